"""Roles as small numbers, and a conversation's first roles as one integer."""

# 0 is no role.
SYSTEM, USER, ASSISTANT, TOOL, UNKNOWN = range(1, 6)
ROLE_NAMES = ("", "system", "user", "assistant", "tool", "unknown")

ROLE_BITS, SIGNED_TURNS = 3, 21

_NAMES = {
    SYSTEM: "system developer",
    USER: "user human prompter instruction question",
    ASSISTANT: "assistant gpt bot model chatgpt chatbot ai response answer",
    TOOL: "tool ipython function observation environment tool_response function_response tool_call function_call",
}
_ROLE_OF = {name: role for role, names in _NAMES.items() for name in names.split()}


def role_named(name: str) -> int:
    """The role that a dataset or a user usually means by a name; 0 if it is none of those."""
    return _ROLE_OF.get(name.lower(), 0)


def roles_from(names: str) -> list[int]:
    """The roles of names that are joined by commas."""
    return [role_named(name) or UNKNOWN for name in names.split(",")]


def sign(roles: list[int]) -> int:
    return sum(role << ROLE_BITS * at for at, role in enumerate(roles[:SIGNED_TURNS]))


def unsign(signature: int) -> list[int]:
    return [role for at in range(SIGNED_TURNS) if (role := signature >> ROLE_BITS * at & 2**ROLE_BITS - 1)]

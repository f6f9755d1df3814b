"""Roles as small numbers, and the names that datasets give them."""

# 0 is no role.
SYSTEM, USER, ASSISTANT, TOOL, UNKNOWN = range(1, 6)
ROLE_NAMES = ("", "system", "user", "assistant", "tool", "unknown")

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

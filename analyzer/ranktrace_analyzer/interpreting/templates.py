"""Learns how a chat template marks roles, from what lies between the turns of made-up conversations."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktrace.format.made_up import WORD, words_of

Header = tuple[str, list[str]]

_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_MOST_PIECES = 12  # of a header; anything longer is the template's prose, which a bundle must not hold
# A template that writes any role as it is given does not know these. The second group is harmless.
_FOREIGN_ROLES = ("human", "gpt", "bot", "model", "ai", "prompter", "Human", "User", "Assistant", "System")
_OTHER_ROLES = ("system", "developer", "tool", "ipython", "function", "observation", "environment")


@dataclass
class Headers:
    headers: list[tuple[str, str]] = field(default_factory=list)  # a role, and the text that begins its turn
    foreign: list[tuple[str, str]] = field(default_factory=list)  # the same for roles that it only copies
    terminator: str = ""
    turn_ends: list[str] = field(default_factory=list)  # tokens that close other turns than replies
    opener: str = ""  # what every header has before and after the role's name, if they share a form
    closer: str = ""
    call: str = ""  # the token that begins a tool call
    pieces: list[str] = field(default_factory=list)  # added tokens and white space that the template writes


class _Form(NamedTuple):
    """What one exchange shows of a template, in pieces."""

    user: list[str]
    assistant: list[str]
    ending: list[str]
    opener: list[str]
    closer: list[str]
    framed: bool
    is_added: Callable[[str], bool]


def _gaps(renderings: dict[str, str], conversation: str, split: Callable[[str], list[str]]) -> list[list[str]] | None:
    """The template's own text before, between and after the turns; None if it refused or reordered them."""
    text, words = renderings.get(conversation, ""), words_of(conversation)
    gaps = []
    for word in words:
        gap, found, text = text.partition(word)
        if not found:
            return None
        gaps.append(split(gap))
    return [*gaps, split(text)]


def _shared(*sequences: list[str]) -> list[str]:
    return [pieces[0] for pieces in itertools.takewhile(lambda pieces: len(set(pieces)) == 1, zip(*sequences))]


def _after(pieces: list[str], start: list[str]) -> list[str]:
    return pieces[len(_shared(pieces, start)) :]


def learn(renderings: dict[str, str], added: list[str], bos: str | None) -> Headers:
    pattern = re.compile("|".join([*map(re.escape, sorted(added, key=len, reverse=True)), r"\w+", r"\s+", r"."]))
    split, is_added = pattern.findall, set(added).__contains__
    gaps = _gaps(renderings, "exchanges", split)
    if gaps is None:
        return Headers()
    _, to_reply, to_user, to_last_reply, tail = gaps
    ending = _shared(to_user, tail)
    if not ending and any(map(is_added, tail[:1])) and is_added(to_user[0]) and any(map(is_added, to_user[1:])):
        ending = to_user[:1]  # the last reply ends with another token than the rest
    user = _after(to_user, ending)
    if user[:1] == [bos] and bos not in to_reply:  # Llama 2 begins every exchange with BOS
        user = user[1:]
    assistant = _after(_shared(to_reply, to_last_reply), ending)
    turn_ends: list[str] = []
    rest = _after(assistant[1:], ending[1:])
    is_closing = assistant[:1] == to_reply[:1] != user[:1] and any(map(is_added, assistant[:1]))
    if is_closing and any(map(is_added, rest)) and _shared(rest, user):  # a question has a terminator of its own
        turn_ends, assistant = assistant[:1], rest
    if not "".join(user).strip() or not "".join(assistant).strip():
        return Headers()
    # Some templates open a reasoning block in every reply. It is not part of the header.
    blocks = [at for at, piece in enumerate(assistant) if at and is_added(piece) and _REASONING.search(piece)]
    assistant = assistant[: min(blocks, default=None)]
    opener = _shared(user, assistant)
    if opener and user[-1] in assistant[len(opener) :] and len(user) > len(opener) + 1:
        assistant = assistant[: assistant.index(user[-1], len(opener)) + 1]
    closer = _shared(user[::-1], assistant[::-1])[::-1]
    headers = [("user", user), ("assistant", assistant)]
    # A template with no terminator ends a reply with the next header.
    terminator = next((piece for piece in ending if is_added(piece)), "")
    template = Headers(terminator=terminator, turn_ends=turn_ends)
    framed = any(map(is_added, opener)) and bool(closer) and len(opener) + len(closer) < min(len(user), len(assistant))
    if framed:
        template.opener, template.closer = "".join(opener), "".join(closer)

    form = _Form(user, assistant, ending, opener, closer, framed, is_added)
    if with_system := _gaps(renderings, "system", split):
        headers += _system_headers(form, gaps[0], with_system, bos)
        turn_ends += [piece for piece in with_system[1][:1] if is_added(piece) and piece not in user + ending]
        gaps += with_system
    if with_tools := _gaps(renderings, "tools", split):
        headers += _tool_headers(form, terminator, *with_tools[2:4])
        template.call = next((piece for piece in with_tools[1] if is_added(piece) and piece not in to_last_reply), "")
        gaps += with_tools
    template.headers = [(role, "".join(pieces)) for role, pieces in headers if _is_terse(pieces)]
    _add_copied_roles(template, renderings, split, ending)
    template.pieces = sorted({piece for gap in gaps for piece in gap if is_added(piece) or piece.isspace()})
    return template


def _system_headers(form: _Form, start: list[str], gaps: list[list[str]], bos: str | None) -> list[Header]:
    user, is_added = form.user, form.is_added
    preamble = list(itertools.takewhile(lambda piece: is_added(piece) and piece != user[0], start))
    is_framed = form.framed or (bool(form.opener) and any(map(is_added, form.closer)))
    system = _first_header(_after(gaps[0], preamble), form.opener if is_framed else [], form.closer, bos)
    if not is_framed and is_added(user[0]):  # the template's prose may come before or after it
        system = list(itertools.takewhile(is_added, itertools.dropwhile(lambda piece: not is_added(piece), system)))
    if "".join(user).strip() in "".join(gaps[1]):
        return [("system", system)]
    # The system text is merged into the user's turn, where it may yet be fenced off.
    is_fenced = _shared(system, user) == user != system and _is_terse(gaps[1])
    return [("system", system), ("user", gaps[1])] if is_fenced else []


def _tool_headers(form: _Form, terminator: str, to_tool: list[str], from_tool: list[str]) -> list[Header]:
    user, is_added, headers = form.user, form.is_added, []
    marks = [at for at, piece in enumerate(to_tool) if piece == terminator]
    tool = _after(to_tool[marks[-1] :], form.ending) if marks else to_tool[max(_last_added(to_tool, is_added), 0) :]
    if any(map(is_added, tool)) and (tool[0] == user[0] or tool[0] not in user):
        last = _last_added(tool, is_added)
        if _shared(tool, user) == user:  # a tool's result inside a user turn
            headers.append(("tool", tool if last < len(user) else tool[: last + 1]))
        else:
            headers.append(
                ("tool", _first_header(tool, form.opener, form.closer, None) if form.framed else tool[: last + 1])
            )
    if "".join(form.assistant).strip() not in "".join(from_tool) and any(map(is_added, from_tool)):
        headers.append(("assistant", from_tool[_last_added(from_tool, is_added) :]))
    return headers


def _is_terse(pieces: list[str]) -> bool:
    words = sum(piece.isalnum() for piece in pieces)
    return len(pieces) <= _MOST_PIECES and words <= 3 and bool("".join(pieces).strip())


def _add_copied_roles(
    template: Headers, renderings: dict[str, str], split: Callable[[str], list[str]], ending: list[str]
) -> None:
    name = WORD.format("role")
    gaps = _gaps(renderings, "copied", split)
    copied = _after(gaps[2], ending) if gaps else []
    # A bare `name:` is too like ordinary text.
    lead, found, _ = "".join(copied).partition(name)
    form = "".join(copied) if found and lead.strip() and _is_terse(copied) else ""
    if template.opener:
        form = template.opener + name + template.closer
    if form and template.headers:
        known = {text.strip() for _, text in template.headers}
        for roles, into in ((_OTHER_ROLES, template.headers), (_FOREIGN_ROLES, template.foreign)):
            into += [(role, text) for role in roles if (text := form.replace(name, role)).strip() not in known]


def _last_added(pieces: list[str], is_added: Callable[[str], bool]) -> int:
    return max((at for at, piece in enumerate(pieces) if is_added(piece)), default=-1)


def _first_header(pieces: list[str], opener: list[str], closer: list[str], bos: str | None) -> list[str]:
    """The header that some text begins with, without the prose that a template may put after it."""
    if opener and opener[0] in pieces:
        pieces = pieces[pieces.index(opener[0]) :]
        ends = range(len(opener) + len(closer), len(pieces) + 1)
        return next((pieces[:end] for end in ends if pieces[end - len(closer) : end] == closer), [])
    pieces = pieces[1:] if pieces[:1] == [bos] else pieces
    line = next((at for at, piece in enumerate(pieces) if at and "\n" in piece), len(pieces))
    named = [at for at, piece in enumerate(pieces[:line]) if "sys" in piece.lower()]
    return pieces[: line + 1] if named or len(pieces) <= 3 else []

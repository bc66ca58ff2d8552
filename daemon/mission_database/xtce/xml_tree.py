"""Parses XML into elements that record whether they were read, so that none is lost silently."""

from collections.abc import Iterator
from functools import lru_cache
from xml.parsers import expat

from midwatch.engine.errors import InputError

MAX_ELEMENTS = 3_000_000
MAX_DEPTH = 64
_MAX_INTEGER_LENGTH = 70  # Characters. Anything longer could overflow a conversion to float.


class UnsupportedError(Exception):
    """A construct cannot be imported. The rest of the database still can."""

    def __init__(self, element: Element, reason: str) -> None:
        self.element, self.reason = element, f"{element.tag}: {reason}"


class Element:
    __slots__ = ("attributes", "children", "file", "is_read", "line", "system", "tag", "text")

    def __init__(
        self, tag: str, attributes: dict[str, str], file: str, line: int, system: str
    ) -> None:
        self.tag = tag  # Without a namespace prefix.
        self.attributes, self.file, self.line = attributes, file, line
        self.system = system  # The path of the enclosing SpaceSystem.
        self.children: list[Element] = []
        self.text = ""
        self.is_read = False

    def find_child(self, *tags: str) -> Element | None:
        """Return the first child that has one of `tags`, and mark it as read."""
        for child in self.children:
            if child.tag in tags:
                child.is_read = True
                return child
        return None

    def find_all(self, *path: str) -> list[Element]:
        """Return the descendants at `path`, in which `*` is any tag, and mark them as read."""
        matches = [self]
        for tag in path:
            parents, matches = matches, []
            for parent in parents:
                for child in parent.children:
                    if child.tag == tag or tag == "*":
                        child.is_read = True
                        matches.append(child)
        return matches

    def require_child(self, *tags: str) -> Element:
        if child := self.find_child(*tags):
            return child
        raise UnsupportedError(self, f"expected {' or '.join(tags)}")

    def get_text(self, attribute: str | None = None, default: str | None = None) -> str:
        """Return `attribute`, or the element's text if it is None."""
        if (text := self.attributes.get(attribute, default) if attribute else self.text) is None:
            raise UnsupportedError(self, f"{attribute} is missing")
        return text.strip()

    def get_number(self, attribute: str | None = None, default: str | None = None) -> int | float:
        text = self.get_text(attribute, default)
        if (number := parse_number(text)) is None:
            raise UnsupportedError(self, f"{attribute or 'the text'} {text[:40]!r} is not a number")
        return number

    def get_integer(self, attribute: str | None = None, default: str | None = None) -> int:
        number = self.get_number(attribute, default)
        if not number.is_integer():
            raise UnsupportedError(self, f"{attribute or 'the value'} {number} is not an integer")
        return int(number)

    def get_boolean(self, attribute: str, default: bool) -> bool:
        text = self.attributes.get(attribute)
        return default if text is None else text.strip().lower() in ("true", "1")

    def iterate_subtree(self) -> Iterator[Element]:
        yield self
        for child in self.children:
            yield from child.iterate_subtree()

    def mark_subtree_read(self) -> None:
        for element in self.iterate_subtree():
            element.is_read = True


@lru_cache(maxsize=4096)  # Sizes, exponents and codes repeat throughout a database.
def parse_number(text: str) -> int | float | None:
    """Parse a decimal, or an integer with the prefix 0x, 0o or 0b."""
    try:
        if "." in text or len(text) > _MAX_INTEGER_LENGTH:
            return float(text)
        if (digits := text.lstrip("+-")).isdecimal():
            return int(text)
        return int(text, 0) if digits[:2].lower() in ("0x", "0o", "0b") else float(text)
    except ValueError:
        return None


def parse_xml(content: bytes, file: str) -> Element:
    """Return the root element. A DTD is refused, so no entity is expanded and no URL is opened."""
    parser = expat.ParserCreate()
    parser.buffer_text = True
    stack = [Element("", {}, file, 0, "")]
    element_count = 0

    def make_error(problem: str) -> InputError:
        return InputError(f"{file}, line {parser.CurrentLineNumber}: {problem}")

    def start_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal element_count
        element_count += 1
        if element_count > MAX_ELEMENTS:
            raise make_error(f"more than {MAX_ELEMENTS:,} elements")
        if len(stack) > MAX_DEPTH:
            raise make_error(f"elements are nested more than {MAX_DEPTH} deep")
        parent, tag = stack[-1], name.rpartition(":")[2]
        system = parent.system
        if tag == "SpaceSystem":
            system += f"/{attributes.get('name', '').strip()}"
        element = Element(tag, attributes, file, parser.CurrentLineNumber, system)
        parent.children.append(element)
        stack.append(element)

    def add_text(text: str) -> None:
        if not text.isspace():
            stack[-1].text += text

    def refuse_doctype(*declaration: object) -> None:
        raise make_error("XTCE has no DOCTYPE, and entities are not expanded; remove it")

    parser.StartElementHandler, parser.CharacterDataHandler = start_element, add_text
    parser.EndElementHandler = lambda name: stack.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        raise make_error(f"invalid XML: {expat.ErrorString(error.code)}") from None
    except LookupError, ValueError:
        raise make_error("the declared encoding is not supported; save it as UTF-8") from None
    # The handlers and the parser form a cycle, which must not keep the tree alive.
    root = stack[0].children.pop()
    if root.tag != "SpaceSystem":
        raise InputError(f"{file} is not XTCE: its root is {root.tag[:40]!r}, not SpaceSystem")
    return root

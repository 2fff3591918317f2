"""Turns a condition into the SQL that is run. SQLite still judges its grammar.

Columns become parameters, and comparisons become calls, as SQLite would rank any text above every number.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

FieldPath = tuple[str, ...]  # a column, and the fields within it

_PART = r"""[^\W\d]\w*|"(?:[^"]|"")*"|`[^`]*`|\[[^\]]*\]"""
_TOKEN = re.compile(
    r"\s+|--[^\n]*|/\*.*?(?:\*/|\Z)"
    r"|(?P<literal>[xX]?'(?:[^']|'')*'|\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?)"
    rf"|(?P<name>(?:{_PART})(?:\.(?:{_PART}|\d+)|\[\d+\])*)(?P<call>(?=\s*\())?"
    r"|(?P<mark>->>|->|<<|>>|<=|>=|<>|!=|==|\|\||.)",
    re.DOTALL,
)
_DATE = re.compile(r"'\d{4}-\d\d-\d\d")
_ORDER = {"<", "<=", ">", ">="}
_EQUALITY = {"=", "==", "!=", "<>"}
_PATTERNS = {"LIKE", "GLOB", "REGEXP"}
_ARITHMETIC = {"+", "-", "*", "/", "%", "||"}
_OF_ONE = {"lower", "upper", "trim", "substr", "instr", "abs", "round"}  # which mean nothing for JSON
_OPERATORS = {
    *_ORDER,
    *_EQUALITY,
    *_PATTERNS,
    *("IS", "NOT", "IN", "BETWEEN", "AND", "ESCAPE", "COLLATE"),
    *("ISNULL", "NOTNULL", "DISTINCT", "FROM"),
}
_SEPARATORS = {",", "OR", "AND", "WHEN", "THEN", "ELSE", "AS"}
_QUERIES = {"SELECT", "WITH", "VALUES"}
_KEYWORDS = {
    *_OPERATORS,
    *_SEPARATORS,
    *("SELECT", "CASE", "NULL", "TRUE", "FALSE", "CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP"),
}
OF_LISTS = {"count", "min", "max", "sum", "avg", "length"}


class Use(NamedTuple):
    """A column or a field, and what the SQL wants of it."""

    path: FieldPath
    # value; each, of a list's items in turn; crop, which is each for a step on crops and else value;
    # items; listed, which is items for any other list and else null; or one of OF_LISTS
    view: str


class _Term(NamedTuple):
    """A token, or with `inside` a pair of brackets or a CASE."""

    text: str
    path: FieldPath = ()
    inside: "list[_Term] | None" = None

    @property
    def word(self) -> str:
        return "" if self.path else self.text.upper()


class Translation:
    """The `sql` has the column `"#N"` for each of `uses`. It raises ValueError.

    Within a subquery, only SQLite can tell which names are the row's. Those are the `outer` ones.
    """

    def __init__(self, text: str, outer: frozenset[str]) -> None:
        self.uses: list[Use] = []
        self._outer = outer
        self.sql = self._expression(_parse(text), is_test=True)

    def _expression(self, terms: list[_Term], is_test: bool) -> str:
        if terms and terms[0].text.upper() in _QUERIES and len(terms) > 1:
            return self._subquery(terms)
        parts, before = list[str](), ""
        for clause, after in _clauses(terms):
            is_tested = {before, after} & {"AND", "OR", "NOT"} or (is_test and not (before or after))
            is_tested = is_tested or before == "WHEN" == terms[0].word
            is_type = before == "AS"
            sql = " ".join(one.text for one in clause) if is_type else self._clause(clause, bool(is_tested))
            parts += sql, after
            before = after
        return " ".join(parts)

    def _clause(self, terms: list[_Term], is_test: bool) -> str:
        if is_test and len(terms) == 1 and (terms[0].path or terms[0].text == "("):
            (only,) = terms
            return self._truth(only) if only.path else f"({self._expression(only.inside or [], True)})"
        runs = [(key, list(run)) for key, run in groupby(terms, lambda one: one.word in _OPERATORS)]
        operands = [run for is_operator, run in runs if not is_operator]
        operators = [" ".join(one.word for one in run) for is_operator, run in runs if is_operator]
        if len(operators) > 1 and set(operators) <= _ORDER:
            raise ValueError("a range is written as x BETWEEN 1 AND 5, or with AND")
        if len(operands) == len(operators) + 1 and (sql := self._comparison(operators, operands)):
            return sql
        return self._operand(terms)

    def _comparison(self, operators: list[str], operands: list[list[_Term]]) -> str | None:
        if operators in (["BETWEEN", "AND"], ["NOT BETWEEN", "AND"]):
            value, low, high = map(self._each, operands)
            within = f"(compare({value}, {low}) >= 0 AND compare({value}, {high}) <= 0)"
            return within if operators[0] == "BETWEEN" else f"(NOT {within})"
        if len(operators) != 1:
            return None
        (operator,), (left, right) = operators, operands
        is_time = any(len(side) == 1 and _DATE.match(side[0].text) for side in operands)
        if operator in _ORDER or (is_time and operator in _EQUALITY):
            return f"compare({self._each(left)}, {self._each(right)}) {operator} 0"
        if _is_name(left) and [one.word for one in right] in (["TRUE"], ["FALSE"]):
            return f"{self._truth(left[0])} {operator} {right[0].word}"
        if operator in ("IN", "NOT IN") and _is_name(right):
            items = self._column(right[0].path, "items")
            among = f"{self._each(left)} {operator} (SELECT value FROM json_each({items}))"
            return f"(CASE WHEN {items} NOTNULL THEN {among} END)"
        if (test := operator.removeprefix("NOT ")) in _PATTERNS and _is_name(left):
            return self._match(left[0].path, test, right, operator != test)
        is_json = any(one.text.startswith(("'[", "'{")) for one in (*left, *right))
        if operator in (*_EQUALITY, "IN", "NOT IN") and not is_json:
            return f"{self._each(left)} {operator} {self._each(right)}"
        return None

    def _match(self, path: FieldPath, test: str, pattern: list[_Term], is_negated: bool) -> str | None:
        """A pattern is tried on a list's items, unless it spells JSON."""
        if test == "LIKE" and any(re.search(r"\A'.*[\"\[{]", one.text) for one in pattern):
            return None
        listed, fits = self._column(path, "listed"), f"{test} {self._operand(pattern)}"
        in_list = f"EXISTS (SELECT 1 FROM json_each({listed}) WHERE value {fits})"
        sql = f"CASE WHEN {listed} ISNULL THEN {self._column(path, 'crop')} {fits} ELSE {in_list} END"
        return f"({'NOT ' * is_negated}{sql})"

    def _truth(self, name: _Term) -> str:
        return f"truth({self._column(name.path, 'value')})"

    def _each(self, terms: list[_Term]) -> str:
        return self._column(terms[0].path, "each") if _is_name(terms) else self._operand(terms)

    def _operand(self, terms: list[_Term]) -> str:
        parts: list[str] = []
        for at, term in enumerate(terms):
            if term.inside is None:
                is_one = any(one.text in _ARITHMETIC for one in terms[max(at - 1, 0) : at + 2])
                parts.append(
                    self._column(term.path, "crop" if is_one else "value") if term.path else term.text
                )
            elif (
                parts
                and parts[-1].lower() in _OF_ONE
                and term.inside
                and _is_name(first := next(_clauses(term.inside))[0])
            ):
                own = _Term(self._column(first[0].path, "crop"))
                parts.append(_enclosed(term, self._expression([own, *term.inside[1:]], is_test=False)))
            elif parts and parts[-1].lower() in OF_LISTS and _is_name(term.inside):
                parts.append(self._column(term.inside[0].path, parts.pop().lower()))
            else:
                parts.append(_enclosed(term, self._expression(term.inside, is_test=False)))
        return " ".join(parts)

    def _subquery(self, terms: list[_Term]) -> str:
        parts = []
        for term in terms:
            if term.inside is not None:
                parts.append(_enclosed(term, self._subquery(term.inside)))
            elif term.path and (".".join(term.path) in self._outer or len(term.path) > 2):
                parts.append(self._column(term.path, "value"))
            elif term.path and not term.text.isidentifier():  # "a typo" would pass for a string
                parts.append(".".join("`{}`".format(part.replace("`", "``")) for part in term.path))
            else:
                parts.append(term.text)
        return " ".join(parts)

    def _column(self, path: FieldPath, view: str) -> str:
        if (use := Use(path, view)) not in self.uses:
            self.uses.append(use)
        return f'"#{self.uses.index(use)}"'


def _parse(text: str) -> list[_Term]:
    """`end` and `group` are our columns' names, so they need no quotes."""
    stack: list[tuple[str, list[_Term]]] = [("", [])]
    for token in (found for found in _TOKEN.finditer(text) if found.lastgroup):
        written, word, (opener, terms) = token[0], token[0].upper(), stack[-1]
        if word in ("(", "CASE"):
            terms.append(_Term(word, inside=(inside := list[_Term]())))
            stack.append((word, inside))
        elif (opener, word) == ("(", ")") or ((opener, word) == ("CASE", "END") and _ends_value(terms)):
            stack.pop()
        elif word == ")":
            raise ValueError("a bracket is closed that is not open")
        elif word in ("'", '"', "`"):
            raise ValueError("a quote is left open")
        else:
            is_keyword = word in _KEYWORDS or (terms and terms[-1].word == "COLLATE")
            is_name = token["name"] and token["call"] is None and not is_keyword
            terms.append(_Term(written, _path(written) if is_name else ()))
    if len(stack) > 1:
        raise ValueError("a bracket or a CASE is left open")
    return stack[0][1]


def _ends_value(terms: list[_Term]) -> bool:
    if not terms or terms[-1].word in {*_OPERATORS, *_SEPARATORS} - {"ISNULL", "NOTNULL"}:
        return False
    return terms[-1].inside is not None or re.search(r"""[\w'"`\].]\Z""", terms[-1].text) is not None


def _path(written: str) -> FieldPath:
    parts = re.findall(rf"{_PART}|\d+", written)
    return tuple(part[1:-1].replace('""', '"') if part[0] in '"`[' else part for part in parts)


def _clauses(terms: list[_Term]) -> Iterator[tuple[list[_Term], str]]:
    """Splits at the words that bind less than a comparison. Gives each clause with the word after it."""
    clause: list[_Term] = []
    is_in_range = False
    for term in terms:
        if term.word == "BETWEEN" or (term.word == "AND" and is_in_range):
            is_in_range = term.word == "BETWEEN"
        elif term.word in _SEPARATORS or (term.word == "NOT" and not clause):
            yield clause, term.word
            clause = []
            continue
        clause.append(term)
    yield clause, ""


def _is_name(terms: list[_Term]) -> bool:
    return len(terms) == 1 and bool(terms[0].path)


def _enclosed(group: _Term, sql: str) -> str:
    return f"({sql})" if group.text == "(" else f"CASE {sql} END"

"""What a truth table's headings say of its columns."""

import re

_TRUE = r"(true|ground[ _-]?truth|ground|truth|actual|gt|expected)"
_LABEL = (
    r"(label|class|classe|categor(y|ie)|target|tag|value|y)s?([ _-]?(name|id|idx|index|[0-9]+))?"
)
_NOT_TRUTH = r"pred(s|icted|ictions?)?|guess|hat|prob(a|s|ability)?|confidence|k?fold|split|subset"


def _matching(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


TRUTH = _matching(rf"{_TRUE}([ _-]?{_LABEL})?|{_LABEL}[ _-]?{_TRUE}")
LABEL = _matching(rf"{_LABEL}|{TRUTH.pattern}")
NAME = _matching(r"(label|class|category)[ _-]?name")
# As pandas and R head the row numbers that they add.
ROW_NUMBER = _matching(r"|index|unnamed: 0")
NOT_TRUTH = _matching(rf"(.*[ _-])?({_NOT_TRUTH})([ _-].*)?|predicted.*|{ROW_NUMBER.pattern}")

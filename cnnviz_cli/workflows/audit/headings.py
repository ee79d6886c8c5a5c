"""What a truth table's headings say of its columns, however their words are joined."""

import re

TRUTH = r".*\b(true|truth|groundtruth|actual|gt|expected)\b.*|y (test|val|valid|train)"
LABEL = r"(label|class|classe|categor(y|ie)|target|tag|value|y)s?( ?(name|id|idx|index|\d+))?"
NAME = r"(label|class|category) ?name"
PATH = r".*\b(image|img|picture|photo|file|filename|filepath|path)s?\b.*"
# As pandas and R head the row numbers that they add.
ROW_NUMBER = r"|index|unnamed 0"
ANSWER = r".*\b(y?pred(s|icted|ictions?)?|guess|y ?hat|k?fold|split|subset)\b.*"
CERTAINTY = r".*\b(prob(a|s|ability)?|confidence|present)\b.*"


def says(heading: str, *forms: str) -> bool:
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading))
    return any(re.fullmatch(form, " ".join(words).lower()) for form in forms)

"""The reward of grpo-gsm8k.yaml."""

import re
from decimal import Decimal

# A minus sign between two numbers is a subtraction.
NUMBER = re.compile(r"(?:(?<![\d)])-\$?)?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text)
    return Decimal(re.sub(r"[$,]", "", found[-1])) if found else None


def reward(answer: str, row: dict) -> float:
    """1 if the answer's last number is the solution's, which ends in a line like `#### 72`."""
    expected = last_number(str(row["answer"]))
    if expected is None:
        raise ValueError("the row's answer holds no number")
    return float(last_number(answer) == expected)

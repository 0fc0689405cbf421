"""The task of grpo.yaml: say which digit a number ends in."""


def prompts():
    for number in range(1000, 10000):
        yield {"prompt": f"{number} ends in ", "answer": str(number % 10)}


def reward(answer: str, row: dict) -> float:
    return float(answer == row["answer"])

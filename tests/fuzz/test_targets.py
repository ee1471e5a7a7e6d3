"""A short, seeded run of each fuzz target, which needs no fuzzer."""

import random

import pytest

from tests.fuzz.targets import TARGETS, check


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_raises_only_our_errors_and_takes_little_memory(name):
    target, seeds = TARGETS[name]
    chance = random.Random(name)
    for seed in seeds():
        target(seed)  # whole, it must pass without any error
        for _ in range(30):
            place = chance.randrange(min(len(seed), 80))
            damage = chance.choice([b"", b"\0", b"\xff" * 4, chance.randbytes(2)])
            check(target, seed[:place] + damage + seed[place + chance.randrange(3) :])

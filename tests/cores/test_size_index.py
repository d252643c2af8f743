"""The index of parked classes gives the answers that a plain search would."""

from random import Random

import pytest

from stower.framework.core.placement.size_index import SizeIndex


@pytest.mark.parametrize("seed", range(5))
def test_the_first_fitting_class_is_that_of_a_plain_search(seed):
    random, index, sizes = Random(seed), SizeIndex(), {}

    def size():
        return tuple(random.randrange(20) for _ in range(3))

    for serial in range(1500):
        if sizes and random.random() < 0.4:
            index.remove(rank := random.choice(list(sizes)))
            del sizes[rank]
        else:
            rank = (random.randrange(3), random.randrange(500), serial)
            sizes[rank] = size()
            index.add(rank, sizes[rank], rank)  # The rank stands in for the class.
        after, rooms = (random.randrange(3), random.randrange(500), 0), [size(), size()]
        fitting = (
            rank
            for rank, asked in sizes.items()
            if rank > after and any(all(map(int.__le__, asked, room)) for room in rooms)
        )
        assert index.first_fitting(after, rooms) == min(fitting, default=None)

"""Simulated clusters that have a pool."""

from stower.common.config.settings import MachineType, PoolSettings
from stower.common.text.units import GIB
from stower.framework.core.model.policy import Policy
from tests.sim.world import World


def kind(cpus, price, gpus=0, memory=64 * GIB, **more):
    return MachineType(round(cpus * 1000), memory, round(price * 1e6), gpus * 1000, **more)


def pooled(types, seed=0, policy=None, **settings):
    world = World(
        seed, policy=Policy(pool=PoolSettings("sim", {}, types, **settings), **policy or {})
    )
    world.run(1)
    return world

import pytest
import torch

from panet_d2.bench.contender import Contender
from panet_d2.bench.fixed_work import fix_work
from panet_d2.bench.workload import Case


def test_an_outside_family_registers_its_own_work_or_is_told_to():
    class Toy(torch.nn.Identity):
        pass

    model, run = Toy(), Contender("cpu", Case(False, (32, 32), 1))
    with pytest.raises(ValueError, match=r"cannot give a Toy fixed work.*fix_work"):
        fix_work(model, run)
    fix_work.register(Toy, lambda model, run: run.lap_after(model, "toy"))
    fix_work(model, run)
    model(0)
    assert list(run.clock.seconds) == ["toy"]

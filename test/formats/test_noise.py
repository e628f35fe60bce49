import pytest
import torch

from lowbit.formats.layout import Layout
from lowbit.formats.noise import fraction_of, noise_key
from lowbit.kernels.dispatch import run
from lowbit.kernels.job import Job, Noise

SIZE = 1 << 18
CHANCE = 4.5 / SIZE**0.5


def _two_streams(trace, first, second):
    first.store(fraction_of(trace.stochastic().dither))
    second.store(fraction_of(trace.stochastic().dither))


def draw(key=1, step=1, origin=0):
    streams = torch.empty(SIZE), torch.empty(SIZE)
    run(_two_streams, Job(Layout(1, SIZE), dict(zip(("first", "second"), streams)), noise=Noise(key, step, origin)))
    return streams


def correlation(x, y):
    return torch.corrcoef(torch.stack([x, y]))[0, 1].abs()


@pytest.mark.parametrize("step", [1, 2, 1000])
def test_noise_is_uniform_and_uncorrelated(step):
    noise, other_stream = draw(step=step)
    counts = torch.histc(noise, 64, 0, 1)
    assert ((counts - SIZE / 64).abs() < 4.5 * (SIZE / 64) ** 0.5).all()
    others = [other_stream, draw(step=step + 1)[0], draw(step=step + 2)[0], draw(key=2, step=step)[0]]
    others += [noise.roll(distance) for distance in (1, 2, 3, 8, 256, 576, 4096)]
    assert max(correlation(noise, other) for other in others) < CHANCE


def test_noise_depends_on_the_global_index_alone():
    assert torch.equal(draw(origin=1000)[0][:-1000], draw()[0][1000:])


def test_keys_are_the_same_in_every_process():
    assert [noise_key(0, 0), noise_key(0, 1)] == [1745674749, 789434850]

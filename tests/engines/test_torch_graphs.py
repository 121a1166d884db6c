"""The passes over a traced graph change no bit, and write over nothing that is still needed."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.errors import InputError

pytestmark = pytest.mark.heavy

OPERATIONS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "square": lambda a, b: a**2 + b**1.0,
    "halve": lambda a, b: a / 2,
    "relu": lambda a, b: a.relu(),
    "transpose": lambda a, b: a.t(),
    "reshape": lambda a, b: a.t().reshape(9).view(3, 3),
    "first row": lambda a, b: a.unbind()[0].expand(3, 3),
    "product": lambda a, b: a @ b,
    "constant": lambda a, b: sys.modules["torch"].ones(3, 3, dtype=a.dtype) * 3,
    "in place": lambda a, b: (a + 1).mul_(b),
}
PLACES = st.integers(0, 20)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), PLACES, PLACES), min_size=1, max_size=9),
    st.lists(PLACES, max_size=2),
)
def test_a_replay_gives_what_the_function_gives(program, kept):
    import torch

    from meshrun.engines.torch_graphs import for_rank, trace

    def function(*inputs):
        values = list(inputs)
        for name, a, b in program:
            values.append(OPERATIONS[name](values[~a % len(values)], values[~b % len(values)]))
        return [values[-1], *(values[at % len(values)] for at in kept)]

    def inputs(seed):
        return list(map(torch.tensor, np.random.default_rng(seed).normal(size=(2, 3, 3))))

    graph = for_rank(trace(function, inputs(0), donated=1), torch.device("cpu"), "none")
    for seed in (1, 2):
        given = inputs(seed)
        torch.testing.assert_close(graph(*given), function(*inputs(seed)), rtol=0, atol=0)
        assert given[1].equal(inputs(seed)[1])


def test_a_donated_input_is_written_over():
    import torch

    from meshrun.engines.torch_graphs import trace

    weight, gradient = torch.ones(4), torch.ones(4)
    (new,) = trace(lambda w, g: [w - g * 0.5], [weight, gradient], donated=1)(weight, gradient)
    assert new is weight
    assert new.tolist() == [0.5] * 4


@pytest.mark.parametrize("rate", [0.1, 0.0])
@pytest.mark.parametrize("case", ["donated", "needed", "transposed", "own gradient", "expanded"])
def test_the_fused_adam_gives_the_formula_and_writes_over_only_what_is_free(case, rate):
    import torch

    from meshrun.engines.torch_adam import ADAM
    from meshrun.engines.torch_graphs import for_rank, trace

    def formula(weight, mean, square, gradient, numbers):
        rate, decay, first, second, epsilon = numbers
        mean, square = mean.lerp(gradient, first), square.lerp(gradient**2, second)
        return weight * (1 - decay) - rate * mean / (square.sqrt() + epsilon), mean, square

    def step(adam, weight, mean, square, gradient, numbers):
        gradients = {"transposed": gradient.t(), "own gradient": weight}
        gradients["expanded"] = gradient[0].expand(19, 19)
        new = adam(weight, mean, square, gradients.get(case, gradient), numbers)
        return [*new, weight + mean + square] if case == "needed" else list(new)

    def inputs():
        arrays = np.random.default_rng(0).random((4, 19, 19), "float32")
        return [*map(torch.tensor, arrays), torch.tensor([rate, rate / 2, 0.2, 0.01, 0.1])]

    traced = trace(lambda *flat: step(ADAM, *flat), inputs(), donated=3)
    results = for_rank(traced, torch.device("cpu"), "none")(*(given := inputs()))
    torch.testing.assert_close(results, step(formula, *inputs()), rtol=1e-6, atol=1e-7)
    in_place = {"needed": [False] * 3, "own gradient": [False, True, True]}.get(case, [True] * 3)
    assert [new is old for new, old in zip(results[:3], given, strict=False)] == in_place
    assert given[3].equal(inputs()[3])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("function", "told"),
    [(lambda x: [x - np.ones(2)], "NumPy"), (lambda x: [x if x.sum() > 0 else -x], "value")],
)
def test_what_a_replay_would_get_wrong_is_refused(function, told):
    import torch

    from meshrun.engines.torch_graphs import trace

    with pytest.raises(InputError, match=told):
        trace(function, [torch.ones(2)])


def test_one_matrix_is_whole_at_a_time_and_a_tied_ones_gradients_are_reduced_apart():
    import torch

    from meshrun.engines import torch_graphs
    from meshrun.engines.torch_collectives import GATHER, SCATTER

    def step(*inputs):
        *shards, x = inputs
        whole = [GATHER(shard, 0, 2, "").requires_grad_() for shard in shards]
        for weight in (*whole, whole[0]):
            x = torch.tanh(x @ (weight * 2).t())
        return [SCATTER(each, 0, 2, "") for each in torch.autograd.grad(x.sum(), whole)]

    inputs = [*(torch.ones(4, 8) for _ in range(5)), torch.ones(3, 8)]
    nodes = list(torch_graphs.trace(step, inputs, state=5, gathers_on_use=True).graph.nodes)
    last_use = {source: at for at, node in enumerate(nodes) for source in node.all_input_nodes}
    whole = [x for x in last_use if getattr(x.meta.get("val"), "shape", None) == (8, 8)]
    alive = [sum(nodes.index(x) <= at < last_use[x] for x in whole) for at in range(len(nodes))]
    assert max(alive) <= 2
    assert sum(node.target is SCATTER for node in nodes) == 6


def test_a_gradient_that_is_written_in_place_is_reduced_only_afterwards():
    import torch

    from meshrun.engines import torch_graphs
    from meshrun.engines.torch_collectives import SCATTER

    def step(shard, x):
        gradient = x * 2
        gradient[0].zero_()
        return [SCATTER(gradient.t(), 0, 2, "")]

    inputs = torch.ones(2, 4), torch.ones(4, 4)
    nodes = torch_graphs.trace(step, inputs, state=1, gathers_on_use=True).graph.nodes
    order = [node.target for node in nodes]
    assert order.index(torch.ops.aten.zero_.default) < order.index(SCATTER)

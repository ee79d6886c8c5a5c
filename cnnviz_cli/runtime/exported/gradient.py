"""The backward pass of an exported network, for any number of spatial axes.

A rule takes the tape, a step, the gradient at one of its outputs and the position of one of its
inputs. It returns the gradient at that input, or raises NotImplementedError. Where an operation has
many forms, the rule learns what it does by running it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from cnnviz_cli.runtime.exported.tape import Kernel, Shape, Step, Tape
from cnnviz_cli.runtime.scores import SOFTNESS
from cnnviz_cli.support.arrays import Floats

STEP = 1e-3  # as a share of 1 + |x|, for the slope of a function of one value


class At(NamedTuple):
    """A step, with the input whose gradient is wanted and the output whose gradient is known."""

    step: Step
    position: int
    output: str

    @property
    def input(self) -> str:
        return self.step.inputs[self.position]

    def require(self, condition: object) -> None:
        if not condition:
            raise NotImplementedError(f"no gradient for this form of {self.step.type}")


Rule = Callable[[Tape, At, str], str]
RULES: dict[str, Rule] = {}


def rule(*kinds: str, any_input: bool = False) -> Callable[[Rule], None]:
    """Enters a rule in the table. Unless `any_input`, the step's other inputs must be constants."""

    def register(function: Rule) -> None:
        def checked(tape: Tape, at: At, gradient: str) -> str:
            varying = [name for name in at.step.inputs if name and name not in tape.constants]
            at.require(any_input or varying == [at.input])
            return function(tape, at, gradient)

        RULES.update(dict.fromkeys(kinds, checked))

    return register


COPIES = ("Identity", "Cast", "Dropout")


@rule(*COPIES, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(tape: Tape, at: At, gradient: str) -> str:
    return tape.reshaped(gradient, tape.shapes[at.input])


@rule("Transpose")
def _transpose(tape: Tape, at: At, gradient: str) -> str:
    order = at.step.settings.get("perm", range(len(tape.shapes[at.input]))[::-1])
    return tape.transposed(gradient, np.argsort(order).tolist())


@rule("Concat", "Stack", any_input=True)
def _concat(tape: Tape, at: At, gradient: str) -> str:
    axis, shape = at.step.settings["axis"], list(tape.shapes[at.output])
    sides = [tape.shapes[x][axis] if at.step.type == "Concat" else 1 for x in at.step.inputs]
    start = np.zeros(len(shape), int)
    start[axis], shape[axis] = sum(sides[: at.position]), sides[at.position]
    return tape.reshaped(tape.reframed(gradient, start, shape), tape.shapes[at.input])


MOVES = ("Slice", "Split", "Gather", "Pad", "Expand", "Tile", "DepthToSpace", "SpaceToDepth")
LEAST_NORMAL = 1 << 23  # the bits of the least float32 that no runtime takes for 0


@rule(*MOVES)
def _move(tape: Tape, at: At, gradient: str) -> str:
    """Runs the operation on the elements' numbers, to learn where each output comes from."""
    shape, move = tape.shapes[at.input], tape.alone(at.step, at.position, at.output)
    # As bit patterns, since float32 holds whole numbers only up to 2²⁴.
    numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    moved = move((numbers + LEAST_NORMAL).view(np.float32))
    is_own, sources = moved != move(np.zeros(shape)), moved.view(np.int32) - LEAST_NORMAL
    if moved.ndim and is_own.any():
        # A box that is copied whole, as in cropping or padding, needs no scattering.
        ends = is_own.argmax(), is_own.size - 1 - is_own.ravel()[::-1].argmax()
        start, sides = _box(moved.shape, *ends)
        first, own_sides = _box(shape, *sources.flat[list(ends)])
        box = sources[tuple(map(slice, start, start + sides))]
        if box.size == is_own.sum() and np.array_equal(
            box.ravel(), numbers[tuple(map(slice, first, first + own_sides))].ravel()
        ):
            inside = tape.reshaped(tape.reframed(gradient, start, sides), own_sides)
            return tape.reframed(inside, -first, shape)
    summed = tape.scattered(gradient, np.where(is_own, sources, numbers.size), numbers.size + 1)
    return tape.reshaped(tape.reframed(summed, [0], [numbers.size]), shape)


def _box(shape: Shape, first: int, last: int) -> tuple[Any, Any]:
    """Returns the corner and the sides of the box between two elements of a flattened array."""
    start, end = (np.array(np.unravel_index(number, shape)) for number in (first, last))
    return start, end + 1 - start


@rule("Resize", "AveragePool")
def _mix(tape: Tape, at: At, gradient: str) -> str:
    """Each axis is mixed by a matrix of its own, which is read off the responses to thin slabs."""
    before, after = tape.shapes[at.input], tape.shapes[at.output]
    axes, lanes = tape.spatial_axes(at.input), tape.channel_axis
    at.require((before[0], before[lanes]) == (after[0], after[lanes]))
    mix = tape.alone(at.step, at.position, at.output)

    def responses(axis: int, slabs: Floats) -> Floats:
        """Gives each channel one row of `slabs`, and reads along a line through the middle."""
        values = np.zeros(before, np.float32)
        np.moveaxis(values, (lanes, axis), (-2, -1))[..., : len(slabs), :] = slabs
        found = np.moveaxis(mix(values), (lanes, axis), (-2, -1))
        return np.array(found[tuple(side // 2 for side in found.shape[:-2])][: len(slabs)])

    # Zero padding may take a share, which each axis but the first would count again.
    kept = 1.0
    for axis in axes:
        slabs = np.array_split(np.eye(before[axis]), math.ceil(before[axis] / before[lanes]))
        matrix = np.concatenate([responses(axis, some) for some in slabs])
        gradient = _mixed(tape, gradient, axis, matrix / kept)
        kept = matrix[:, after[axis] // 2].sum()
    return gradient


def _mixed(tape: Tape, values: str, axis: int, matrix: Floats) -> str:
    """Multiplies the values along one axis by a matrix of new × old."""
    shape = tape.shapes[values]
    ahead, behind = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if behind == 1:
        mixed = tape.product(tape.reshaped(values, (ahead, shape[axis])), matrix.T)
    else:
        mixed = tape.product(matrix[None], tape.reshaped(values, (ahead, shape[axis], behind)))
    return tape.reshaped(mixed, (*shape[:axis], len(matrix), *shape[axis + 1 :]))


@rule("MaxPool")
def _max_pool(tape: Tape, at: At, gradient: str) -> str:
    shape = tape.shapes[at.input]
    return tape.reshaped(tape.scattered(gradient, tape.maxima(at.step), math.prod(shape)), shape)


RELUS = ("Relu", "Relu6")


@rule(*RELUS)
def _relu(tape: Tape, at: At, gradient: str) -> str:
    """With the tape's gates, which `runtime/jobs.py` describes."""
    axes, is_capped = tape.spatial_axes(at.input), at.step.type == "Relu6"
    is_map = len(axes) > 1 and max(tape.shapes[at.input][axis] for axis in axes) > 1
    if tape.gates == "soft" and is_map:
        centred = tape.add("Sub", at.input, tape.reduced("ReduceMean", at.input, axes))
        deviation = tape.reduced("ReduceMean", tape.add("Abs", centred), axes)
        sharpness = tape.add("Div", 1 / SOFTNESS, tape.add("Add", deviation, 1e-20))
        gate = tape.add("Sigmoid", tape.add("Mul", at.input, sharpness))
        if is_capped:
            beyond = tape.add("Mul", tape.add("Sub", at.input, 6.0), sharpness)
            gate = tape.add("Sub", gate, tape.add("Sigmoid", beyond))
        return tape.add("Mul", gradient, gate)
    is_open = _is_within(tape, at.output, 6.0) if is_capped else tape.is_positive(at.output)
    passed = tape.add("Relu", gradient) if tape.gates == "guided" else gradient
    return tape.add("Mul", passed, is_open)


def _is_within(tape: Tape, values: str, top: float) -> str:
    """Returns 1 where a tensor that runs from 0 to `top` is at neither end."""
    return tape.is_positive(tape.add("Min", values, tape.add("Sub", top, values)))


def _sigmoid_slope(tape: Tape, values: str) -> str:
    """As 1 / (eˣ + 2 + e⁻ˣ), which is not 0 where the sigmoid has rounded to 0 or 1."""
    power = tape.add("Exp", values)
    total = tape.add("Add", tape.add("Add", power, 2.0), tape.add("Div", 1.0, power))
    return tape.add("Div", 1.0, total)


BENT_AT_ZERO = ("LeakyRelu", "PRelu", "Abs")  # and straight on each side, so no step may cross 0
ACTIVATIONS = (
    *("LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Clip", "HardSigmoid", "HardSwish", "Mish"),
    *("Gelu", "QuickGelu", "Swish", "Softplus", "Softsign", "Tanh", "Sigmoid"),
)


@rule(
    *ACTIVATIONS,
    *("Add", "Sum", "Sub", "Mul", "Div", "Neg", "Abs", "Max", "Min", "Where", "Pow", "Square"),
    *("SquaredDifference", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos"),
    any_input=True,
)
def _element_wise(tape: Tape, at: At, gradient: str) -> str:
    if (slope := _slope(tape, at)) is not None:
        gradient = tape.add("Mul", gradient, slope)
    return _unbroadcast(tape, gradient, tape.shapes[at.input])


def _slope(tape: Tape, at: At) -> str | float | None:
    """Returns each element's derivative, or None if that is 1."""
    x, y, inputs = at.input, at.output, at.step.inputs
    match at.step.type, at.position:
        case ("Add" | "Sum", _) | ("Sub", 0):
            return None
        case "Sub" | "Neg", _:
            return -1.0
        case "Mul", position:
            return inputs[1 - position]
        case "Div", 0:
            return tape.add("Div", 1.0, inputs[1])
        case "Div" | "Reciprocal", _:
            return tape.add("Div", tape.add("Neg", y), x)
        case "Sqrt", _:  # as steep as need be at 0, where a sum of squares passes nothing on
            return tape.add("Div", 0.5, tape.add("Add", y, 1e-20))
        case "Rsqrt", _:
            return tape.add("Div", tape.add("Mul", y, -0.5), x)
        case "Pow", 0 if inputs[1] in tape.constants:
            power = tape.constants[inputs[1]].astype(float)
            lowered = tape.add("Min", tape.add("Pow", x, power - 1), 1e20)
            return tape.add("Mul", lowered, power)
        case "Exp", _:
            return y
        case "Log", _:
            return tape.add("Div", 1.0, x)
        case "Sigmoid", _:
            return _sigmoid_slope(tape, x)
        case "Clip" | "Max" | "Min", _:
            return tape.add("Sub", 1.0, tape.is_positive(tape.add("Abs", tape.add("Sub", y, x))))
        case "HardSigmoid", _:
            return tape.add("Mul", _is_within(tape, y, 1.0), at.step.settings.get("alpha", 0.2))
        case "HardSwish", _:  # x × gate / 6
            gate = tape.add("Min", tape.add("Relu", tape.add("Add", x, 3.0)), 6.0)
            bent = tape.add("Mul", x, _is_within(tape, gate, 6.0))
            return tape.add("Mul", tape.add("Add", gate, bent), 1 / 6)
        case "Where", position:
            ones = np.ones(tape.shapes[x])
            return tape.again(at.step, {3 - position: np.zeros(tape.shapes[y]), position: ones})[0]
    # For any other, one central difference gives them all.
    least = 1e-20 if at.step.type in BENT_AT_ZERO else 1.0
    step = tape.add("Mul", tape.add("Add", tape.add("Abs", x), least), STEP)
    ends = [tape.add(kind, x, step) for kind in ("Add", "Sub")]
    rise = tape.add("Sub", *(tape.again(at.step, {at.position: end})[0] for end in ends))
    return tape.add("Div", rise, tape.add("Sub", *ends))


def _unbroadcast(tape: Tape, gradient: str, shape: Shape) -> str:
    """Sums over the axes along which an input of this shape was broadcast."""
    whole = tape.shapes[gradient]
    own = [1] * (len(whole) - len(shape)) + list(shape)
    axes = [axis for axis, side in enumerate(whole) if own[axis] != side]
    return tape.reshaped(tape.reduced("ReduceSum", gradient, axes), shape)


@rule("MatMul", any_input=True)
def _product(tape: Tape, at: At, gradient: str) -> str:
    def turned(name: str, wanted: bool) -> str:
        if not wanted:
            return name
        if name in tape.constants:
            return tape.named(tape.constants[name].mT)
        *ahead, rows, columns = range(len(tape.shapes[name]))
        return tape.transposed(name, [*ahead, columns, rows])

    at.require(min(len(tape.shapes[name]) for name in at.step.inputs) > 1)
    flags = [bool(at.step.settings.get(name)) for name in ("transA", "transB")]
    other = turned(at.step.inputs[1 - at.position], not flags[1 - at.position])
    found = tape.product(*[gradient, other][:: -1 if at.position else 1])
    return _unbroadcast(tape, turned(found, flags[at.position]), tape.shapes[at.input])


@rule("Gemm")
def _dense(tape: Tape, at: At, gradient: str) -> str:
    own = at.step.settings
    at.require(at.position == 0 and not own.get("transA"))
    weights = tape.constants[at.step.inputs[1]]
    weights = own.get("alpha", 1.0) * (weights if own.get("transB") else weights.T)
    rows = math.prod(tape.shapes[gradient]) // len(weights)
    found = tape.product(tape.reshaped(gradient, (rows, len(weights))), weights)
    return tape.reshaped(found, tape.shapes[at.input])


@rule("BatchNormalization")
def _batch_norm(tape: Tape, at: At, gradient: str) -> str:
    scale, _, _, variance = (tape.constants[name] for name in at.step.inputs[1:])
    gains = scale / np.sqrt(variance + at.step.settings.get("epsilon", 1e-5))
    return tape.add("Mul", gradient, gains.reshape(-1, *[1] * (len(tape.shapes[gradient]) - 2)))


@rule("InstanceNormalization", "LayerNormalization")
def _normalisation(tape: Tape, at: At, gradient: str) -> str:
    """With z the standardised input and h the scaled gradient, (h − mean h − z mean hz) / σ."""
    own, rank = at.step.settings, len(tape.shapes[at.input])
    first, scale = own.get("axis", -1) % rank, tape.constants[at.step.inputs[1]]
    if at.step.type == "InstanceNormalization":
        first, scale = 2, scale.reshape(-1, *[1] * (rank - 2))
    mean = partial(tape.reduced, "ReduceMean", axes=range(first, rank))
    centred = tape.add("Sub", at.input, mean(at.input))
    variance = mean(tape.add("Mul", centred, centred))
    deviation = tape.add("Sqrt", tape.add("Add", variance, own.get("epsilon", 1e-5)))
    z, h = tape.add("Div", centred, deviation), tape.add("Mul", gradient, scale)
    shared = tape.add("Add", mean(h), tape.add("Mul", z, mean(tape.add("Mul", h, z))))
    return tape.add("Div", tape.add("Sub", h, shared), deviation)


@rule("Softmax", "LogSoftmax", "LpNormalization")
def _along_an_axis(tape: Tape, at: At, gradient: str) -> str:
    x, y, own = at.input, at.output, at.step.settings
    total = partial(tape.reduced, "ReduceSum", axes=[own.get("axis", -1) % len(tape.shapes[x])])
    if at.step.type == "LogSoftmax":
        return tape.add("Sub", gradient, tape.add("Mul", tape.add("Exp", y), total(gradient)))
    along = total(tape.add("Mul", gradient, y))
    if at.step.type == "Softmax":
        slope = tape.add("Mul", y, own["beta"]) if own.get("beta", 1) != 1 else y
        return tape.add("Mul", slope, tape.add("Sub", gradient, along))
    at.require(own.get("p", 2) == 2)
    length = tape.add("Add", total(tape.add("Mul", x, y)), 1e-20)
    return tape.add("Div", tape.add("Sub", gradient, tape.add("Mul", y, along)), length)


@rule("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")
def _reduce(tape: Tape, at: At, gradient: str) -> str:
    kind, shape = at.step.type, tape.shapes[at.input]
    axes = list(range(2 if kind.startswith("Global") else 0, len(shape)))
    if any(at.step.inputs[1:]):
        axes = (tape.constants[at.step.inputs[1]].ravel() % len(shape)).tolist() or axes
    kept = [1 if axis in axes else side for axis, side in enumerate(shape)]
    gradient, result = (tape.reshaped(name, kept) for name in (gradient, at.output))
    if "Max" in kind:  # cells that tie share the gradient
        wins = tape.add("Sub", 1.0, tape.is_positive(tape.add("Sub", result, at.input)))
        return tape.add(
            "Mul", gradient, tape.add("Div", wins, tape.reduced("ReduceSum", wins, axes))
        )
    if kind == "ReduceL2":
        return tape.add("Mul", gradient, tape.add("Div", at.input, tape.add("Add", result, 1e-20)))
    share = 1.0 if kind == "ReduceSum" else math.prod(kept) / math.prod(shape)
    return tape.add("Expand", tape.add("Mul", gradient, share), shape, shape=shape)


class _Geometry:
    """How a convolution's fine maps line up with its coarse ones. Arrays go by spatial axis."""

    def __init__(self, tape: Tape, kernel: Kernel, fine: str, coarse: str) -> None:
        self._tape, self._axes = tape, tape.spatial_axes(fine)
        self._batch = tape.shapes[fine][0]
        self.fine, self.coarse = (np.take(tape.shapes[x], self._axes) for x in (fine, coarse))
        self.span = (np.array(kernel.weights.shape[2:]) - 1) * kernel.dilations + 1
        self.reach = (self.coarse - 1) * kernel.strides + self.span
        implied = ((self.reach - self.fine).clip(min=0) + kernel.rounds_up) // 2
        self.before = implied if kernel.before is None else np.array(kernel.before)

    def shape(self, channels: int, sides: Any) -> list[int]:
        """Returns the shape of maps with these channels and sides, in the tape's layout."""
        first = self._tape.channel_axis == 1
        return [self._batch, channels, *sides] if first else [self._batch, *sides, channels]

    def reframed(self, maps: str, start: Any, sides: Any) -> str:
        corner = np.zeros(len(self._axes) + 2, int)
        corner[self._axes] = start
        channels = self._tape.shapes[maps][self._tape.channel_axis]
        return self._tape.reframed(maps, corner, self.shape(channels, sides))


@rule("ConvTranspose")
def _transposed_convolution(tape: Tape, at: At, gradient: str) -> str:
    kernel = tape.kernel(at.step)
    geometry = _Geometry(tape, kernel, at.output, at.input)
    framed = geometry.reframed(gradient, -geometry.before, geometry.reach)
    return tape.convolved(framed, kernel, tape.shapes[at.input])


@rule("Conv")
def _convolution(tape: Tape, at: At, gradient: str) -> str:
    """A convolution with the flipped kernel, as runtimes are far slower at transposed ones.

    With strides, it gives each phase of the input as further channels, which are then interleaved.
    """
    kernel, channels = tape.kernel(at.step), tape.shapes[at.input][tape.channel_axis]
    geometry, (weights, strides, dilations, *_) = (
        _Geometry(tape, kernel, at.input, at.output),
        kernel,
    )
    count, ones = len(strides), [1] * len(strides)
    if max(strides) > 1:  # write the gaps of a dilated kernel out
        spaced = np.zeros((*weights.shape[:2], *geometry.span), np.float32)
        spaced[tuple(slice(None, None, gap) for gap in (1, 1, *dilations))] = weights
        weights, dilations = spaced, ones
    sides = np.array(weights.shape[2:])
    phases, taps = np.minimum(strides, sides), -(-sides // strides)
    weights = np.pad(weights, [(0, 0), (0, 0), *((0, n) for n in taps * phases - sides)])
    groups, inputs = channels // weights.shape[1], weights.shape[1]
    # From groups, outputs, inputs and (tap, phase) pairs to groups, inputs, phases, outputs, taps.
    weights = weights.reshape(groups, -1, inputs, *np.stack([taps, phases], 1).ravel())
    tap_axes = range(3, 3 + 2 * count, 2)
    weights = np.flip(weights, tuple(tap_axes))
    weights = weights.transpose(0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes)
    weights = weights.reshape(channels * phases.prod(), -1, *taps)

    margin = (taps - 1) * dilations
    first, offset = np.divmod(geometry.before, strides)
    cells = -(-(offset + geometry.fine) // strides)
    framed = geometry.reframed(gradient, first - margin, cells + margin)
    spread = tape.convolved(
        framed, Kernel(weights, ones, dilations), geometry.shape(len(weights), cells)
    )
    if max(strides) > 1:
        spread = _interleaved(tape, spread, channels, cells, phases, strides)
        spread = tape.reshaped(spread, geometry.shape(channels, cells * strides))
    return geometry.reframed(spread, offset, geometry.fine)


def _interleaved(
    tape: Tape, maps: str, channels: int, cells: Any, phases: Any, strides: Shape
) -> str:
    """Moves each phase from among the channels to its place after its cell, in a stride's room."""
    count, batch = len(cells), tape.shapes[maps][0]
    pairs, room = np.arange(count)[:, None], np.stack([cells, strides], 1).ravel()
    if tape.channel_axis == 1:
        parts, whole = [batch * channels, *phases, *cells], [batch * channels, *room]
        order = [0, *(pairs + np.array([1 + count, 1])).ravel()]
    else:
        cells, room[0] = [batch * cells[0], *cells[1:]], batch * room[0]
        parts, whole = [*cells, channels, *phases], [*room, channels]
        order = [*(pairs + np.array([0, count + 1])).ravel(), count]
    moved = tape.transposed(tape.reshaped(maps, parts), list(map(int, order)))
    return tape.reframed(moved, [0] * len(whole), whole)


def before_activation(tape: Tape, name: str) -> str:
    """Returns the input of the activation that made this tensor, or the tensor if none did."""
    step = tape.maker(name)
    while step and step.type in COPIES:
        step = tape.maker(step.inputs[0])
    if step and step.type == "Mul":  # as in x × sigmoid(x)
        for value, gate in (step.inputs, step.inputs[::-1]):
            if gate != value and before_activation(tape, gate) == value:
                return value
    return step.inputs[0] if step and step.type in (*RELUS, *ACTIVATIONS) else name


def backwards(tape: Tape, seeds: Mapping[str, str], sources: Sequence[str]) -> list[str]:
    """Adds the steps of the backward pass, and returns the gradient at each source.

    Args:
        tape: The network.
        seeds: Some of its tensors, each with the name of the gradient there.
        sources: Some of its inputs.
    """
    moved = {name for name in tape.downstream(sources) if tape.dtypes[name].kind == "f"}
    parts = {name: [seed] for name, seed in seeds.items()}

    def total(name: str) -> str:
        shape = tape.shapes[name]
        terms = parts.get(name) or [tape.add("Expand", 0.0, shape, shape=shape)]
        return reduce(partial(tape.add, "Add"), terms)

    for step in tape.steps[::-1]:
        for output in (name for name in step.outputs if name in parts and name in moved):
            if step.type not in RULES:
                raise NotImplementedError(f"no gradient for {step.type}")
            gradient = total(output)
            for position, name in enumerate(step.inputs):
                if name in moved:
                    found = RULES[step.type](tape, At(step, position, output), gradient)
                    parts.setdefault(name, []).append(found)
    return list(map(total, sources))

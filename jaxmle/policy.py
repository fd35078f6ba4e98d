"""The choice of route: on the host or compiled, whole or in passes, in pieces of what size, and from what start.

Every choice follows from counted work and from the kind of device. The clock plays no part, so a script gives the same
digits on every run. A choice may change how long a fit takes, and never its answer; so tolerances and stated limits
are not here, but beside their mathematics. Ask `policy()`, and change the answers with `using_policy`.

Sizes are in *numbers*, the entries of an array. *Costs* are in the unit of `tracing.host.plan`, in which one call of
NumPy costs `CALL`. A regression's *work* is the numbers that one Newton step goes through.
"""

import math
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmle.numerics.context import assigned
from jaxmle.numerics.immutable import immutable
from jaxmle.tracing.backend import devices, free_bytes, host_devices, on_cpu
from jaxmle.tracing.host.plan import CALL

# What a call of a compiled program costs. It then saves this share of the cost in NumPy.
DISPATCH, SAVED_SHARE = 30 * CALL, 0.7
# What a compiled regression saves on each number of an evaluation.
SAVED_PER_NUMBER = 100
# Each slab costs a call, so data in memory that fill this many for every worker take slabs this many times longer.
LONG_SLABS = 4
# An accelerator's memory is this many times a block's data, and this many times the widest array of a program. Two
# programs run at once, and each may hold a few dozen such arrays.
BLOCKS_IN_MEMORY, ARRAYS_IN_MEMORY = 64, 512
# The memory assumed of a device that does not report it.
USUAL_DEVICE_BYTES = 2**33


@immutable(kw_only=True)
class Policy:
    """The thresholds between routes, and the questions that they answer. The defaults were measured on CPUs."""

    # The device.
    accelerated: bool | None = None  # whether to plan for an accelerator; None asks JAX, when that first matters
    device_bytes: int | None = None  # the memory to plan for on each accelerator; None asks how much is free
    fewest_to_send: int = 2**22  # numbers in one step of a job, for it to run on an accelerator
    launch_numbers: int = 2**11  # that the host goes through while an accelerator starts one operation
    kept_share: float = 0.75  # of an accelerator's memory, for the rows that stay there between passes

    # On the host or compiled.
    program_cost: int = 600_000_000  # of compiling any program
    operation_cost: int = 6_000_000  # of compiling each of its operations
    loop_cost: int = 6_000_000_000  # of compiling Newton's whole loop over a block of datasets
    regression_cost: int = 2_000_000_000  # of compiling the whole objective of one response
    most_compiled_numbers: int = 2**21  # in its widest array; past this, XLA loses its gain in paging temporaries
    most_compiled_batches: int = 16  # of a sparse factorization; more take longer to compile than to hand to NumPy
    fewest_traced: int = 12  # responses; fewer are fitted in less time than tracing their objective would take
    most_traced_linear: int = 200_000  # work of a linear mixed model that is traced
    most_traced_equations: int = 8000  # the same for many responses by Henderson's equations, which NumPy does sooner
    fewest_for_host_steps: int = 30_000  # numbers in an evaluation, from which `maximize` compiles nothing else
    most_traced_laplace: int = 40_000  # work of any other model with effects that is traced for many responses

    # One dataset: whole, or in passes over slabs of rows, each summed a chunk at a time.
    fewest_rows_in_passes: int = 1024
    whole_for_newton: int = 2**17  # numbers in a Hessian's temporaries, up to which the rows go in one piece
    whole_for_gradients: int = 2**24  # the same for a method that forms no Hessian
    chunk_numbers: int = 2**13  # in a chunk's widest array, which should stay in a core's cache
    slab_bytes: int = 2**22
    kept_bytes: int = 2**25  # of slabs that the host keeps between passes
    run_numbers: int = 2**18  # in a regression's designs, for the rows that one core takes at a time

    # Many datasets: in blocks, of which so many lanes are evaluated side by side.
    block_bytes: int = 2**24
    block_work: int = 2**29  # arithmetic per Newton step; a short block keeps Ctrl-C prompt
    least_share: int = 2**25  # arithmetic per step; a worker with less would only wait for Python's lock
    lane_numbers: int = 2**14  # in the widest array of all the lanes of a compiled loop: within a core's cache
    most_lanes: int = 256
    call_numbers: int = 2**16  # in the widest array of one compiled evaluation of many datasets
    fewest_batched_rows: int = 128  # of a glm's responses; with fewer, a compiled loop repays its compiling sooner
    tile_rows: int = 32  # groups of uneven size are cut into tiles; fewer rows cost less than the step that follows
    most_padding: int = 16  # such groups are read at one length, up to this many times their own

    # Head starts: from a sample of the rows, or by cheap curvature.
    start_rows: int = 4_000  # that a regression's starting values are taken from
    sample_divisor: int = 16  # a sample has one in so many of the rows
    sample_bytes: int = 2**25  # the most in a sample of a hand-written model's data
    fewest_sampled: int = 16_000  # rows in a sample of a regression's
    minibatch_rows: int = 2**13  # the most in one step of an optax optimizer over large data
    fewest_for_cheap_curvature: int = 12  # coordinates, from which a pass over the rows is mostly spent on the Hessian
    price_of_secants: float = 2.0  # gradients in the cost of a Hessian, from which secants from a sample's may pay
    price_of_sparing: float = 4.0  # the same, from which they need no sample, and go so near that one Hessian will do
    sweep_cost: int = 150_000  # of a sweep's calls for each operation, which its Hessian must save
    fewest_swept_columns: int = 256  # of a few linear predictors; fewer are quicker compiled, a row at a time
    sweep_numbers: int = 2**17  # in the widest array of a chunk that is swept
    tracing_cost: int = 1_500_000  # of tracing the gradient of one operation
    linear_head_start: int = 1_000_000  # work, past which a linear mixed model climbs by the average information
    laplace_head_start: int = 40_000  # work, past which Laplace's approximation climbs by Gauss-Newton curvature

    # The derivatives of a hand-written model.
    working_numbers: int = 2**22  # in an array that carries derivatives in several directions at once
    most_forward_in_scans: int = 8  # coordinates, up to which a scan is differentiated in forward mode
    most_row_directions: int = 6  # per row; the program grows with their pairs, so more are quicker in reverse mode
    most_dense_latents: int = 8  # so few are integrated densely, with no search for their structure
    side_by_side: int = 2**17  # numbers in an array of all the latents' colours and directions that go together
    most_stored: int = 2**19  # numbers per array, up to which those directions share some thirty stored derivatives
    most_changes: int = 2**23  # numbers in the changes of all Hessian products, for the directions that go together

    # Normal densities with a dense covariance.
    fewest_normal_entries: int = 4  # in a hand-written one's vector, for its derivatives to be taken in closed form
    most_normal_slopes: int = 2**24  # numbers in the slopes of its vectors, where they do not share a mean
    fewest_for_average_information: int = 250  # entries or cells, from which a model climbs by that
    fewest_dense_cells: int = 48  # of a field or a kinship, for a regression to work with their covariance itself
    most_dense_cells: int = 6000  # in one block of that covariance
    dense_products: float = 30  # how many times as much work the sparse equations take on a dense matrix of one size

    # Loops that are differentiated in Taylor arithmetic, as flows.
    most_flow_variables: int = 10  # per element of the result; four derivatives in ten take 1,001 coefficients
    most_flow_numbers: int = (
        2**23
    )  # in the coefficients of all a scan's steps; past this, JAX's derivatives are quicker
    flow_lanes: int = 128  # members of a batch that one call of a small flow takes
    fewest_alone: int = 32  # elements in a flow's results, from which each member of a batch is a call of its own

    # A regression's algebra.
    most_density_directions: int = 30  # predictors and other numbers; a row's density has derivatives for each pair
    coded_design_work: float = 5e7  # rows times columns squared, past which a design's factors may stay as codes
    counting_cost: float = 30.0  # of adding a row to a table of sums, in multiplications of a dense X'WX
    wide_columns: int = 100  # a factor of more levels is kept as its codes, if a dense design would be costly
    dense_design_work: float = 1e10  # rows times columns squared, past which it is
    crossed_effects: tuple[int, int] = (200, 6000)  # the fewest and most in the dense matrix of crossed factors
    crossed_pairs: int = 2**25  # the most pairs of them that the largest factor's levels link
    crossed_fill: float = 0.1  # with a smaller share of the pairs linked, the sparse factorization is as quick
    iterative_head_start: float = 2e4  # cube of their dense matrix's side, per entry, past which they climb iteratively
    cross_products: int = 2**21  # the most numbers in the dense cross-products of a linear mixed model's effects
    inverse_products: int = 2**25  # numbers in the changes of their factor along all coordinates, if held at once
    residual_products: int = 2**25  # numbers in the cross-products kept for each distinct entry of a residual precision

    def is_accelerated(self) -> bool:
        """Whether the work is planned for an accelerator."""
        return not on_cpu() if self.accelerated is None else self.accelerated

    def sends_to_accelerator(self, numbers: float) -> bool:
        """Whether a job runs on an accelerator, if one of its steps goes through so many numbers."""
        return numbers > self.fewest_to_send and self.is_accelerated()

    def sends_program(self, launches: int, numbers: int, travelling: int) -> bool:
        """The same for a program of so many operations on so many numbers, if each call moves some to and fro.

        So a long loop of small steps stays on the host, and so does one whose results are as large as its work.
        """
        return self.sends_to_accelerator(numbers - self.launch_numbers * launches - 16 * travelling)

    def sends_covariance(self, side: int, coordinates: int) -> bool:
        """The same for a dense covariance, if there is room for it and its slopes in so many coordinates."""
        return self.sends_to_accelerator(4 * side**2) and 8 * side**2 * (10 + 2 * coordinates) <= self.device_room()

    def sent_rows(self, rows: int, width: int) -> int:
        """How many rows of a regression an accelerator sums at a time, or 0 if they are too few or do not fit there."""
        if not (self.sends_to_accelerator(rows * width) and self.keeps_slabs(8 * rows * width)):
            return 0
        runs = len(devices()) * math.ceil(rows * (width + 16) / (16 * self.device_numbers() * len(devices())))
        return -(-rows // runs)

    def devices(self) -> list[Any]:
        """The devices that the work is planned for."""
        return devices() if self.is_accelerated() else host_devices()

    def device_room(self) -> int:
        """The bytes to plan for on an accelerator. They are a power of two, so that few shapes are compiled."""
        return self.device_bytes or 2 ** int(math.log2(max(1, free_bytes() or USUAL_DEVICE_BYTES)))

    def device_numbers(self) -> int:
        """The most numbers in one array of a program on an accelerator."""
        return max(1, self.device_room() // (8 * ARRAYS_IN_MEMORY))

    def compiling_cost(self, operations: int) -> int:
        """The cost of compiling a program of so many operations. It runs in NumPy until `saving` adds up to this."""
        return self.program_cost + self.operation_cost * operations

    def loop_compiling_cost(self, operations: int) -> int:
        """The cost of compiling the Hessian of a program with a `scan`, which is some ten times as long."""
        return self.compiling_cost(10 * operations)

    def compiled_loop_cost(self, operations: int, coordinates: int, is_wide: bool) -> int:
        """The cost of that Hessian once compiled, for so many operations on single numbers in all the steps.

        It `is_wide` if series run side by side, and so share the steps' overhead.
        """
        if is_wide and self.sends_to_accelerator(operations):
            return DISPATCH
        return DISPATCH + operations * (coordinates + 1) * min(coordinates + 1, 8) * (1 if is_wide else 2)

    def saving(self, cost: int) -> int:
        """What a compiled call saves, where NumPy's costs so much."""
        return max(0, int(cost * SAVED_SHARE) - DISPATCH)

    def regression_saving(self, numbers: int) -> int:
        """What compiling saves on one evaluation of a regression whose widest array has so many numbers."""
        return SAVED_PER_NUMBER * numbers if numbers <= self.most_compiled_numbers else 0

    def prefers_dense_covariance(self, sizes: np.ndarray, cubes: float) -> bool:
        """Whether a regression works with dense blocks of so many cells, and not with the sparse equations.

        `cubes` adds up the cubes of the sides of the dense matrices in those equations. Every further block
        costs as much in calls as one of 160 cells in arithmetic.
        """
        work = (sizes.astype(float) ** 3).sum() + 160**3 * (len(sizes) - 1)
        return bool(
            self.fewest_dense_cells <= sizes.max() <= self.most_dense_cells and work <= self.dense_products * cubes
        )

    def traces(self, responses: int) -> bool:
        """Whether so many responses are fitted as one block, and not one after another."""
        return responses >= self.fewest_traced

    def steps_on_host(self, members: int, coordinates: int, largest: int) -> bool:
        """Whether evaluating a batch outweighs stepping it in NumPy. A member's widest array has `largest` numbers."""
        return members * coordinates * (largest - 4 * coordinates) >= self.fewest_for_host_steps

    def takes_passes(self, rows: int, largest: int, hessian: int | None) -> bool:
        """Whether to split the rows of a log-likelihood whose largest array has `largest` numbers.

        `hessian` counts those in the Hessian's largest temporary, and is None if no Hessian is formed.
        """
        if rows < self.fewest_rows_in_passes:
            return False
        if hessian is None:
            return largest > self.whole_for_gradients
        return max(largest, 4 * rows, hessian) > self.whole_for_newton

    def chunk_rows(self, width: int, rows: int) -> int:
        """Rows per chunk, a power of two, for `rows` in all, of which each adds `width` numbers to the widest array."""
        # Padding a last chunk wastes a quarter at most.
        numbers = min(self.device_numbers(), width * rows // 4) if self.is_accelerated() else self.chunk_numbers
        return 2 ** int(math.log2(max(256, numbers // width)))

    def slab_chunks(self, chunk_bytes: int, bytes_in_memory: float, workers: int) -> int:
        """Chunks per slab. A stream has no `bytes_in_memory`. An accelerator's chunks are as large as they can be."""
        if self.is_accelerated():
            return 1
        is_long = bytes_in_memory > LONG_SLABS**2 * self.slab_bytes * workers
        return max(1, self.slab_bytes * (LONG_SLABS if is_long else 1) // chunk_bytes)

    def keeps_slabs(self, total_bytes: float) -> bool:
        """Whether the slabs of one pass are kept for the next."""
        if not self.is_accelerated():
            return total_bytes <= self.kept_bytes
        return total_bytes <= self.kept_share * self.device_room() * len(devices())

    def run_rows(self, width: int) -> int:
        """How many rows of a regression with `width` columns stay in the cache."""
        return min(2**15, max(self.run_numbers // max(1, width), 4 * width))

    def counted_rows(self, width: int) -> int:
        """The same for a coded design. Each run fills and rotates its tables, and needs rows to pay for that."""
        return self.run_numbers * max(1, width**3 // 2**25) // 2

    def prefers_counting(self, columns: int, numbers: int, parts: int) -> bool:
        """Whether X'WX is quicker by counting, for so many `columns`: some of `numbers`, and the rest in coded `parts`.

        Reading a dense row costs as much as some twenty further columns would.
        """
        return self.counting_cost * parts * (parts / 2 + numbers + 2) < (columns - numbers) * (columns + numbers + 20)

    def block_room(self) -> int:
        """The most bytes of data in a block."""
        return self.device_room() // BLOCKS_IN_MEMORY if self.is_accelerated() else self.block_bytes

    def block_size(
        self, count: int, dataset_bytes: int, dataset_work: float, workers: int, most: int | None = None
    ) -> int:
        """Datasets per block: within the limits, even among the workers, and rounded so that few programs compile.

        Each of `count` datasets has so many bytes and so much arithmetic in a step. `most` replaces the limits.
        """
        room = self.block_room()
        if most and self.is_accelerated():
            most = min(most, max(1, 8 * room // dataset_bytes))
        most = most or max(1, int(min(room / dataset_bytes, self.block_work * room / self.block_bytes / dataset_work)))
        blocks = -(-count // most)
        blocks += -blocks % int(np.clip(count * dataset_work // self.least_share, 1, workers))
        size = -(-count // blocks)
        grain = max(min(most, 16), 2 ** (size.bit_length() - 4))
        return int(min(most, -(-size // grain) * grain))

    def loop_lanes(self, numbers: int) -> int:
        """How many datasets a compiled loop vectorizes, given the widest array in one dataset's evaluation."""
        if self.is_accelerated():
            return self.call_lanes(numbers)
        lanes = 2 ** int(math.log2(max(1, min(self.lane_numbers / numbers, self.most_lanes))))
        return lanes if lanes >= 8 else 1

    def call_lanes(self, numbers: int) -> int:
        """As `loop_lanes`, for one compiled evaluation whose Newton steps are taken on the host."""
        if self.is_accelerated():
            return 2 ** int(math.log2(max(1, self.device_numbers() // max(1, numbers))))
        return self.host_lanes(numbers)

    def host_lanes(self, numbers: int) -> int:
        """As `call_lanes`, for an evaluation that must stay in a core's cache."""
        return max(1, min(1024, self.call_numbers // max(1, numbers)))

    def sample_rows(self, rows: int, row_bytes: int, parameters: int) -> int | None:
        """How many rows to fit a hand-written model to first, or None if that would not pay."""
        size = int(min(rows / self.sample_divisor, self.sample_bytes / row_bytes))
        return size if size >= max(1000, 20 * parameters) else None

    def curvature_rows(self, rows: int, parameters: int, chunk: int) -> int | None:
        """How many rows give a Hessian that secants can start from, or None if that takes more than half."""
        size = -(-max(10 * parameters, min(int(rows / self.sample_divisor), 100 * parameters)) // chunk) * chunk
        return size if 2 * size <= rows else None

    def swept_rows(self, width: int, rows: int) -> int:
        """As `chunk_rows`, for a sweep, which has many calls for each chunk. The chunks are even, to spare padding."""
        chunks = -(-rows // max(2, self.sweep_numbers // width))
        return max(2, -(-rows // (chunks + chunks % 2)))

    def hessian_price(self, gradient: float, hessian: float, operations: int, has_sample: bool) -> float:
        """How many gradients cost as much as a Hessian, given the work of each; or 0 if secants would not pay.

        They spare about four Hessians, at the cost of a second program of so many `operations`.
        """
        price = hessian / (gradient + 3 * CALL * operations + 1)
        least = self.price_of_secants if has_sample else max(self.price_of_secants, self.price_of_sparing)
        return price if price >= least and 4 * hessian > self.tracing_cost * operations else 0.0

    def regression_sample_rows(self, rows: int, width: int) -> int | None:
        """How many rows stand for all in a regression with `width` columns, or None if all are as quick."""
        size = max(self.fewest_sampled, 100 * width, rows // self.sample_divisor)
        return size if rows > 2 * size else None

    def starts_from_sample(self, rows: int) -> bool:
        """Whether a regression without effects is first fitted to a sample."""
        return rows > self.sample_divisor * self.start_rows

    def prefers_cross_products(self, first: int, rest: int, products: int, numbers: int) -> bool:
        """Whether a linear mixed model is quicker on dense cross-products than on its sparse factor.

        Its largest term has `first` effects, and the others `rest`. A step on the sparse factor goes through so many
        `numbers`, multiplies so many `products` in matrices, and makes some hundreds of calls more.
        """
        dense = (first + rest) * (rest + 10)
        return dense <= self.cross_products and dense * (rest + 100) < products + 300 * numbers + 1500 * CALL

    def prefers_cheap_curvature(self, coordinates: int) -> bool:
        """Whether a sum over rows is climbed without exact Hessians, until it is near its maximum."""
        return coordinates >= self.fewest_for_cheap_curvature


_current: ContextVar[Policy] = ContextVar("policy", default=Policy())  # noqa: B039 (it is frozen)


def policy() -> Policy:
    """The policy in force. jaxmle's worker threads take that of the thread that they work for."""
    return _current.get()


def using_policy(**changes: Any) -> AbstractContextManager[Policy]:
    """Change some fields of the policy for the work inside. A program that was traced before keeps its shape."""
    return assigned(_current, replace(policy(), **changes))

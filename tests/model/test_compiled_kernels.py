"""The machine code that Triton makes for each kind of card. support/kernel_faults.py says what counts as a fault."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton

from redpoll.model.backends import cuda
from support import compile_for_card
from support.kernel_faults import count_spills, is_serialized, wide_share
from support.machine_code import MachineCode


def reports_of(*arguments):
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
    assert "Traceback" not in process.stderr, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def reports():
    """By capability. Compiling takes one core, so two run at once."""
    with ThreadPoolExecutor(2) as pool:
        yield {each: pool.submit(reports_of, compile_for_card.__file__, str(each)) for each in compile_for_card.CARDS}


@pytest.mark.slow
@pytest.mark.parametrize("capability", compile_for_card.CARDS)
def test_every_kernel_compiles_to_sound_code(reports, capability):
    own = reports[capability].result()
    assert [report["case"] for report in own] == list(compile_for_card.CASES)
    assert {report["case"]: report["faults"] for report in own if report["faults"]} == {}

    lowering = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("lowering/*.py"))
    launched = set(re.findall(r"Launch\(\s*\w+\.(\w+),", lowering))
    assert {kernel for report in own for kernel in report["kernels"]} == launched, "a new kernel needs a case"


@pytest.mark.slow
@pytest.mark.skipif(triton.__version__ >= "3.9", reason="this Triton waits before it overwrites the registers")
def test_a_norm_fused_into_a_large_tile_compiles_to_a_race():
    script = """
import triton.language as tl
from redpoll.model.backends.cuda.kernels import linear
from support import compile_for_card

linear.MOST_FUSED_ROWS = tl.constexpr(2048)
compile_for_card.CASES["fused"] = compile_for_card.CASES["llama-3.2-1b"][0], {}, [16, 2048]
compile_for_card.main("90", "fused")
"""
    [report] = reports_of("-c", script)
    races = [fault for fault in report["faults"] if "a race" in fault]
    assert races
    assert all("linear for 2048 rows" in race for race in races)


def loop_of(*instructions):
    lines = [f"/*0*/ {instruction} ;" for instruction in [*instructions, "@P0 BRA `(.L_x_1)", "EXIT"]]
    return MachineCode("\n".join(["/*0*/ NOP ;", ".L_x_1:", *lines]))


PRODUCT = "HGMMA.64x64x16.F32 R24, R4, gdesc[UR4], R24, gsb0"  # its left operand is R4 to R7


@pytest.mark.parametrize(
    ("write", "groups_left_in_flight", "is_race"),
    [("MOV R7, R0", 1, True), ("LDS.64 R3, [R0]", 1, True), ("MOV R8, R0", 1, False), ("MOV R7, R0", 0, False)],
)
def test_a_race_across_trips_is_seen_in_compiled_code(write, groups_left_in_flight, is_race):
    code = loop_of(write, PRODUCT, f"WARPGROUP.DEPBAR.LE gsb0, {groups_left_in_flight:#x}")
    assert bool(code.races()) == is_race


def test_spills_narrow_loads_and_lone_products_are_seen_in_compiled_code():
    [loop] = loop_of("LDG.E.128 R8, [R0]", *["LDG.E.U16 R9, [R0]"] * 8, "STL [R1], R2", *[PRODUCT] * 4).product_loops
    assert (count_spills(loop), wide_share(loop), is_serialized(loop)) == (1, 0.5, True)

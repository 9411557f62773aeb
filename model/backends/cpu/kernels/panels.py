"""Write a quantized weight's codes into the panels that codes.py reads. It runs only while a model loads."""

from ..jit import EntryPoint, ceil_div, inlined
from ..simd.codes import EACH_BYTE, QUADS, SLICE
from ..simd.pointers import Bytes, Ints, Longs, as_ints
from ..simd.target import LANES
from .codes import CHUNK_SLICES, read_format


@EntryPoint
def write_panels(
    form_at: int, num_panels: int, depth: int, headers: Ints, quads: Ints, memory: Bytes, starts: Longs
) -> None:
    """`headers` has what precedes each chunk's slices. `quads` is a byte for each code, in rows of whole slices."""
    form = read_format(form_at, 0)
    num_slices = ceil_div(depth, SLICE)
    header_words = form.slices_at // 4
    for panel in range(num_panels):
        chunk = as_ints(memory + starts[panel])
        for first_slice in range(0, num_slices, CHUNK_SLICES):
            for word in range(header_words):
                chunk[word] = headers[word]
            headers += header_words
            count = min(num_slices - first_slice, CHUNK_SLICES)
            for lane in range(LANES):
                own_quads = quads + ((panel * LANES + lane) * num_slices + first_slice) * QUADS
                runs = chunk + (header_words + lane)
                for index in range(count):
                    write_slice(own_quads + index * QUADS, form.bits, runs + index * form.bits * LANES)
            chunk += form.chunk_size // 4


@inlined
def write_slice(quads: Ints, bits: int, runs: Ints) -> None:
    """One column's."""
    if bits == 8:
        write_field(quads, 0, 8, runs)
        return
    write_field(quads, 0, 4, runs)
    if bits == 5:
        write_field(quads, 4, 1, runs + 4 * LANES)
    elif bits == 6:
        write_field(quads, 4, 2, runs + 4 * LANES)


@inlined
def write_field(quads: Ints, lowest_bit: int, num_bits: int, runs: Ints) -> None:
    """Some bits of each code, which take as many runs."""
    quads_in_run = QUADS // num_bits
    mask = EACH_BYTE * ((1 << num_bits) - 1)
    for run in range(num_bits):
        word = 0
        for place in range(quads_in_run):
            word |= (quads[run * quads_in_run + place] >> lowest_bit & mask) << place * num_bits
        runs[run * LANES] = word

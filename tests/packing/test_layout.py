"""Whatever documents the host reads from a mask show exactly the keys that the mask does."""

import numpy
import torch

from coda_compile.ops.documents import Documents
from coda_compile.packing import layout

BATCH, LENGTH = 3, 9


def random_mask(draw):
    q, k = numpy.arange(LENGTH)[:, None], numpy.arange(LENGTH)
    real = draw.random((BATCH, 1, LENGTH)) < draw.choice([0.6, 1])
    real &= (k >= draw.integers(-9, 4, (BATCH, 1, 1))) & (k < draw.integers(4, 14, (BATCH, 1, 1)))
    documents = (draw.random((BATCH, 1, LENGTH)) < draw.choice([0, 0.3])).cumsum(2)
    window = (k >= q - draw.choice([0, 2, 99])) & (k <= q + draw.choice([-1, 0, 0, 1, 99]))
    mask = real & window & (documents == documents.swapaxes(1, 2))
    return mask ^ (draw.random(mask.shape) < draw.choice([0, 0, 0.005]))


def shown_by(found, count):
    keys = numpy.arange(count) if found.key_rows is None else found.key_rows.numpy()
    shown, query_starts, key_starts = numpy.zeros((count, count), bool), *(x.tolist() for x in found[:2])
    for own in range(len(query_starts) - 1):
        for query in range(*query_starts[own : own + 2]):
            place = query - query_starts[own + 1] + key_starts[own + 1]
            for key in range(*key_starts[own : own + 2]):
                sides = (found.left, place - key), (found.right, key - place)
                shown[query, keys[key]] = all(side is None or far <= side for side, far in sides)
    return shown


def test_random_masks():
    draw, accepted = numpy.random.default_rng(0), 0
    for _ in range(3000):
        mask = random_mask(draw)
        ends = mask.argmax(2), LENGTH - 1 - mask[..., ::-1].argmax(2)
        sights = numpy.stack([*ends, mask.sum(2), mask.any(1)]).reshape(1, 4, -1).astype(numpy.int32)
        live = numpy.flatnonzero(sights[0, 3] | (draw.random(BATCH * LENGTH) < draw.choice([0, 0.2, 1])))
        own = layout.Layout(BATCH, LENGTH, live, layout.row_count(len(live), 0), torch.device("cpu"))
        if not len(live) or not (found := layout.further_inputs(own, sights, None, 0, ())):
            continue
        shown = shown_by(Documents.read(torch.from_numpy(found["table_0"]), found["header_0"]), own.count)
        expected = numpy.zeros_like(shown[: len(live)])
        expected[:, : len(live)] = torch.block_diag(*torch.from_numpy(mask)).numpy()[live][:, live]
        assert (shown[: len(live)] == expected).all() and not shown[len(live) :, : len(live)].any()
        accepted += 1
    assert 1000 < accepted < 2500

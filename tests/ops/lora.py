"""A LoRA layer with random slots, and its results in float64, for every back end's tests."""

import torch

from stoker.ops.interface import LoraFormat, LoraRows

# By slot, each projection's rank. None leaves the projection alone.
RANKS = [(16, 16, 16), (1, None, 24), (None, None, None), (40, 8, 3)]


class RandomLora:
    def __init__(self, inputs, outputs, dtype):
        self.format = LoraFormat(inputs, outputs, len(RANKS), 40, dtype)
        stored = getattr(torch, dtype)
        self.updates = {
            (slot, part): (
                (torch.randn(rank, inputs) / inputs**0.5).to(stored),
                (torch.randn(size, rank) / rank**0.5).to(stored),
                0.5 + slot + part / 3,
            )
            for slot, ranks in enumerate(RANKS)
            for part, (rank, size) in enumerate(zip(ranks, outputs, strict=False))
            if rank
        }

    def load(self, ops):
        """Load it over another adapter, whose values must leave no trace."""
        (handle,) = ops.allocate_loras([self.format])
        inputs, outputs, num_slots, rank, _ = self.format
        for slot in range(num_slots):
            for part, size in enumerate(outputs):
                a, b = torch.full((rank, inputs), torch.nan), torch.full((size, rank), torch.nan)
                ops.load_lora(handle, slot, part, a, b, 1.0)
            ops.clear_lora(handle, slot)
        for (slot, part), update in self.updates.items():
            ops.load_lora(handle, slot, part, *update)
        return handle

    def expected(self, base, x, slots):
        out = base.double()
        offsets = self.format.part_offsets
        for (slot, part), (a, b, scaling) in self.updates.items():
            update = x.double() @ a.double().T @ b.double().T * scaling
            out[slots == slot, offsets[part] : offsets[part + 1]] += update[slots == slot]
        return out


def random_slots(num_rows):
    return torch.randint(-1, len(RANKS), (num_rows,), dtype=torch.int32)


def add_lora(ops, handle, base, x, slots):
    upload = ops.device.upload
    out = upload(base.clone())
    ops.add_lora(out, upload(x), handle, LoraRows(upload(slots)))
    return out.cpu()


def add_lora_embeddings(ops, handle, base, input_ids, vocab_start, slots):
    upload = ops.device.upload
    out = upload(base.clone())
    ops.add_lora_embeddings(out, upload(input_ids), vocab_start, handle, LoraRows(upload(slots)))
    return out.cpu()


def one_hot(input_ids, vocab_start, size):
    return (input_ids[:, None] == torch.arange(vocab_start, vocab_start + size)).double()

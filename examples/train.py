"""Train a small Llama on the bytes of text files, once per backend, and compare the loss curves.

python examples/train.py README.md docs/*.md --backends eager inductor coda
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure


def train(backend: str, text: bytes, settings: argparse.Namespace) -> list[float]:
    from transformers import AutoModelForCausalLM, LlamaConfig, get_cosine_schedule_with_warmup

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(settings.seed)  # Every backend gets the same weights and the same batches.
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=settings.width,
        intermediate_size=3 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.width // 64,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, settings.sequence, 1)
    batches = windows[torch.randint(len(windows), (settings.steps, settings.batch))].to(device)

    def compute_loss(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    if backend != "eager":
        # Without a GPU, the reference target runs the same plan in PyTorch.
        on_reference = backend == "coda" and device == "cpu"
        options = {"coda.target": "reference", "coda.min_rows": 0} if on_reference else None
        compute_loss = torch.compile(compute_loss, backend=backend, options=options)  # type: ignore[arg-type]

    # Small updates vanish in bf16, so the optimizer works on float32 copies of the weights.
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=5e-4, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, settings.steps // 10, settings.steps)
    losses = []
    for step, ids in enumerate(batches, start=1):
        loss = compute_loss(ids.long())
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        schedule.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.detach().copy_(master)
        losses.append(loss.item())
        if step % 50 == 0 or step in (1, settings.steps):
            print(f"{backend:>8}  step {step:4}  loss {losses[-1]:.4f}", flush=True)
    return losses


def compare(curves: dict[str, list[float]], plot_path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    loss_axes, gap_axes = figure.subplots(2, sharex=True)
    for backend, losses in curves.items():
        (line,) = loss_axes.plot(losses, label=backend, linewidth=1)
        if backend != "eager":
            gap = torch.tensor(losses) - torch.tensor(curves["eager"])
            gap_axes.plot(gap, color=line.get_color(), linewidth=1)
            print(f"{backend}: |loss - eager's| mean {gap.abs().mean():.5f}, max {gap.abs().max():.5f}")
    loss_axes.set(ylabel="Loss, nats per byte")
    loss_axes.legend()
    gap_axes.set(xlabel="Optimizer step", ylabel="Loss minus eager's")
    figure.savefig(plot_path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="text to train on")
    backends = ["eager", "inductor", "coda"]
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends, help="eager always runs")
    sizes = {"steps": 300, "width": 512, "layers": 4, "batch": 16, "sequence": 512}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="folder for train.json and train.png"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace curves that are already there")
    settings = parser.parse_args()

    if min(vars(settings)[name] for name in sizes) < 1 or settings.sequence < 2 or settings.width % 64:
        parser.error("sizes must be positive, --sequence at least 2, and --width a multiple of 64")
    curves_path, plot_path = settings.out / "train.json", settings.out / "train.png"
    if (curves_path.exists() or plot_path.exists()) and not settings.overwrite:
        parser.error(f"{settings.out} already has curves; choose another --out, or pass --overwrite")
    try:
        text = b"\n".join(path.read_bytes() for path in settings.files)
        if len(text) < (needed := settings.batch * settings.sequence):
            parser.error(f"the files hold {len(text):,} bytes, but one batch takes {needed:,}")
        settings.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")

    # Compiling takes longer than training, so each backend gets a process of its own.
    chosen = list(dict.fromkeys(["eager", *settings.backends]))
    with ProcessPoolExecutor(len(chosen), multiprocessing.get_context("spawn")) as pool:
        curves = dict(
            zip(chosen, pool.map(partial(train, text=text, settings=settings), chosen), strict=True)
        )
    curves_path.write_text(json.dumps(curves) + "\n")
    compare(curves, plot_path)
    print(f"Saved {curves_path} and {plot_path}")


if __name__ == "__main__":
    main()

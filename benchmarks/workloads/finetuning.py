"""LoRA through TRL's `SFTTrainer` with its defaults, set up as each contender's own manual says."""

from __future__ import annotations

import importlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import coda_compile
from benchmarks.harness.compilers import graphs_compiled, strict_options
from benchmarks.harness.results import Entry
from benchmarks.harness.turns import GpuLock
from benchmarks.workloads import batches
from benchmarks.workloads.models import Workload

FIRST_STEPS = 6
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


def nf4_config(compute_dtype: torch.dtype = torch.bfloat16) -> Any:
    """QLoRA's usual settings, which are also Unsloth's."""
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


@dataclass
class FineTuning:
    """One process's run. Contenders load the same checkpoint from `folder`, as users would."""

    workload: Workload
    device: str
    folder: Path
    timed_steps: int
    accumulated: int
    is_4bit: bool
    lock: GpuLock

    def save_model(self) -> None:
        import tokenizers
        import transformers

        sizes = self.workload.config | {"num_hidden_layers": self.workload.layers}
        numbers = {f"{name}_id": number for number, name in enumerate(_SPECIAL)}
        config = transformers.AutoConfig.for_model(self.workload.family, **sizes, **numbers)
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.folder)
        words = [*_SPECIAL.values(), *(f"w{x}" for x in range(len(_SPECIAL), config.vocab_size))]
        table = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, words[-1])
        tokenizer = tokenizers.Tokenizer(table)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(
            self.folder
        )

    def train(self, contender: str, packages: Path | None) -> Entry:
        """`packages` is a folder of them, which comes before those installed."""
        sys.path[:0] = [str(packages)] if packages else []
        os.chdir(self.folder.parent)  # Unsloth writes its generated code here
        model, tokenizer = self._load(contender)
        import datasets
        import pyarrow
        import transformers
        import trl

        steps, on_gpu = FIRST_STEPS + self.timed_steps, self.device == "cuda"
        times, graphs = [], []

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *unused: Any, **others: Any) -> None:
                if on_gpu:
                    torch.cuda.synchronize()
                times.append(time.perf_counter())
                graphs.append(graphs_compiled())
                if on_gpu and len(times) == FIRST_STEPS:
                    torch.cuda.reset_peak_memory_stats()

        rows = batches.completions(
            model.config.vocab_size, steps * self.workload.batch, self.workload.sequence
        )
        data = datasets.Dataset(pyarrow.Table.from_pylist(rows), fingerprint="completions")
        settings = trl.SFTConfig(
            "output",
            use_cpu=not on_gpu,
            per_device_train_batch_size=max(1, self.workload.batch // self.accumulated),
            gradient_accumulation_steps=self.accumulated,
            max_length=self.workload.sequence,
            max_steps=steps,
            completion_only_loss=True,
            use_liger_kernel=contender == "liger",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            model, args=settings, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]
        )
        started = time.perf_counter()
        found = {"loss": trainer.train().training_loss, "start_s": times[FIRST_STEPS - 1] - started}
        found |= {"ms": 1e3 * (times[-1] - times[FIRST_STEPS - 1]) / self.timed_steps, "graphs": graphs[-1]}
        return found | ({"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {})

    def _load(self, contender: str) -> tuple[Any, Any]:
        if contender == "unsloth":  # which must be imported before the libraries that it patches
            loader = importlib.import_module("unsloth").FastLanguageModel
            model, tokenizer = loader.from_pretrained(
                str(self.folder), max_seq_length=self.workload.sequence, load_in_4bit=self.is_4bit
            )
            return loader.get_peft_model(model, r=16, target_modules=_PROJECTIONS), tokenizer
        import peft
        import transformers

        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder,
            dtype=torch.bfloat16,
            device_map=self.device,
            quantization_config=nf4_config() if self.is_4bit else None,
        )
        adapters = peft.LoraConfig(r=16, target_modules=_PROJECTIONS, task_type="CAUSAL_LM")
        model = peft.get_peft_model(base, adapters)
        if contender == "coda":
            coda_compile.prepare(model, strict_options(self.device))
        if contender == "inductor":
            base.config.use_cache = False
            for layer in base.get_decoder().layers:
                layer.compile()
        return model, transformers.AutoTokenizer.from_pretrained(self.folder)

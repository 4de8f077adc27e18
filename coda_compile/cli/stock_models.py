"""A Hugging Face model from its configuration alone, and a random batch of what it trains on."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from coda_compile.api.dry_runs import WithoutLargeWork
from coda_compile.cli.loading import UsageError
from coda_compile.notices import warn_once

# Whisper and BART have causal language models too, which are only their decoders.
_TASKS = {
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
    "SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "CausalLM": "CAUSAL_LM",
}
_PATCHES_ACROSS = 32  # where a model takes images of any size
_SAMPLES = 160_000  # ten seconds of sound

Batch = dict[str, Any]


def build(name: str, device: str | None) -> Any:
    """With no device, its weights are never written."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        for own in (config, config.get_text_config(decoder=True)):
            own.use_cache = False
        tasks = [
            x
            for x, key in _TASKS.items()
            if type(config) in getattr(transformers, f"MODEL_FOR_{key}_MAPPING")
        ]
        if not tasks:
            raise ValueError(f"{config.model_type} generates no text; pass file.py:factory instead")
        with torch.device(device or "meta"):
            model = getattr(transformers, f"AutoModelFor{tasks[0]}").from_config(config, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot build a model from {name}: {str(error).splitlines()[0]}") from error
    if not device:
        # Memory that is never touched costs nothing. A buffer may hold indices.
        model.to_empty(device="cpu").tie_weights()
        for buffer in model.buffers():
            buffer.zero_()
    # The warning about a class name that gives no loss would break the graph.
    model.loss_type = model.loss_type or "ForCausalLM"
    return model.train()


def random_batch(model: Any, batch: int, sequence: int) -> Batch:
    config, text = model.config, model.config.get_text_config(decoder=True)
    limits = [getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions")]
    length = min([sequence, *filter(None, limits)])
    with torch.device(model.device):
        tokens = torch.randint(text.vocab_size, (batch, length))
        if not config.is_encoder_decoder and hasattr(model, "get_image_features"):
            return _with_images(model, tokens)
        return {model.main_input_name: _main_input(model, tokens), "labels": tokens}


def _main_input(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    config, name = model.config, model.main_input_name
    sizes: tuple[int, ...]
    if name == "input_ids":
        return tokens
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        sizes = config.num_mel_bins, 2 * config.max_source_positions  # a convolution halves them
    elif name == "input_values":
        sizes = (_SAMPLES,)
    elif name == "pixel_values" and (square := _image_sizes(getattr(config, "encoder", config))):
        sizes = square
    else:
        raise UsageError(
            f"cannot tell the shape of {config.model_type}'s {name}; pass file.py:factory instead"
        )
    return torch.randn(len(tokens), *sizes, dtype=model.dtype)


def _image_sizes(vision: Any) -> tuple[int, ...]:
    size = getattr(vision, "image_size", None)
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(vision, "num_channels", 3), *sides) if sides else ()


def _images(model: Any, count: int) -> Iterator[Batch]:
    """The forms that processors give them: patches with their grids, whole, or several for each sample."""
    vision, takes = getattr(model.config, "vision_config", None), inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes and vision and hasattr(vision, "patch_size"):
        patch = (
            getattr(vision, "in_channels", 3)
            * getattr(vision, "temporal_patch_size", 1)
            * vision.patch_size**2
        )
        yield {
            "pixel_values": torch.randn(count * _PATCHES_ACROSS**2, patch, dtype=model.dtype),
            "image_grid_thw": torch.tensor([[1, _PATCHES_ACROSS, _PATCHES_ACROSS]] * count),
        }
    elif sizes := _image_sizes(vision):
        pixels = torch.randn(count, *sizes, dtype=model.dtype)
        extents = {"image_sizes": torch.tensor([sizes[1:]] * count)}
        for shaped in (pixels, pixels[:, None]):
            yield {"pixel_values": shaped}
            yield from [{"pixel_values": shaped} | extents] * ("image_sizes" in takes)


def _with_images(model: Any, tokens: torch.Tensor) -> Batch:
    """Each sample starts with one image. The model itself tells how many tokens that takes."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    marks: dict[str, Any] = {
        x: getattr(config, f"{x}_token_id", None) for x in ("image", "video", "audio", "vision_start")
    }
    for mark in filter(None, marks.values()):
        tokens[tokens == mark] = 0
    for images in _images(model, len(tokens)) if marks["image"] is not None else ():
        if not (count := _token_count(model, images) // len(tokens)):
            continue
        if count + 1 >= tokens.shape[1]:
            raise UsageError(f"an image takes {count} tokens, so --sequence must be longer")
        is_image = torch.zeros_like(tokens)
        tokens[:, 0], is_image[:, 1 : count + 1] = marks["vision_start"] or 0, 1
        kinds = {name: is_image for name in ("mm_token_type_ids", "token_type_ids") if name in takes}
        labels = tokens.masked_fill(is_image.bool(), -100)
        return (
            {"input_ids": tokens.masked_fill(is_image.bool(), marks["image"]), "labels": labels}
            | images
            | kinds
        )
    warn_once(f"cannot tell how {config.model_type} takes images, so it gets only text; pass file.py:factory")
    return {"input_ids": tokens, "labels": tokens}


def _token_count(model: Any, images: Batch) -> int:
    """Zero if the model does not take this form."""
    with contextlib.suppress(Exception), torch.no_grad(), WithoutLargeWork():
        features = model.get_image_features(**images, return_dict=True).pooler_output
        return sum(part.shape[:-1].numel() for part in features)
    return 0

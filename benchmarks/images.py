"""Describe pictures through the openai client and through transformers: the words, and the time."""

import argparse
import asyncio
import base64
import time
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI
from own_server import serving

QUESTION = {"type": "text", "text": "Describe this picture."}


async def by_stoker(args: argparse.Namespace) -> list[tuple[float, str]]:
    answers = []
    async with (
        serving(args.model, "--dtype", args.dtype) as server,
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        for path in args.pictures:
            url = "data:image/*;base64," + base64.b64encode(path.read_bytes()).decode()
            content: Any = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
            began = time.monotonic()
            reply = await client.chat.completions.create(
                model=args.model,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=args.tokens,
            )
            answers.append((time.monotonic() - began, reply.choices[0].message.content or ""))
    return answers


def by_transformers(args: argparse.Namespace) -> list[tuple[float, str]]:
    import transformers
    from PIL import Image

    load: Any = transformers.AutoProcessor.from_pretrained
    processor = load(args.model, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=args.dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt, answers = processor.apply_chat_template(messages, add_generation_prompt=True), []
    for path in args.pictures:
        began = time.monotonic()
        inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=args.tokens)
        text = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.append((time.monotonic() - began, text))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    ours, theirs = asyncio.run(by_stoker(args)), by_transformers(args)
    for path, (our_time, our_text), (time_, text) in zip(args.pictures, ours, theirs, strict=True):
        print(f"{path.name}: Stoker {our_time:.1f} s, transformers {time_:.1f} s")
        print(f"  both: {text!r}" if our_text == text else f"  {our_text!r}\n  {text!r}")


if __name__ == "__main__":
    main()

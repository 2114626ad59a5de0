"""Have Stoker and transformers describe images, and compare their text and their time."""

import argparse
import asyncio
import base64
import time
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI
from own_server import serving

QUESTION = {"type": "text", "text": "Describe this picture."}


async def run_stoker(args: argparse.Namespace) -> list[tuple[float, str]]:
    """Return the seconds and the text for each image, through the openai client."""
    answers = []
    async with (
        serving(args.model, "--dtype", args.dtype) as server,
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        for path in args.images:
            url = "data:image/*;base64," + base64.b64encode(path.read_bytes()).decode()
            content: Any = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
            start = time.monotonic()
            reply = await client.chat.completions.create(
                model=args.model,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=args.tokens,
            )
            answers.append((time.monotonic() - start, reply.choices[0].message.content or ""))
    return answers


def run_transformers(args: argparse.Namespace) -> list[tuple[float, str]]:
    """Return the seconds and the text for each image."""
    import transformers
    from PIL import Image

    load: Any = transformers.AutoProcessor.from_pretrained
    processor = load(args.model, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=args.dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    answers = []
    for path in args.images:
        start = time.monotonic()
        inputs = processor(text=prompt, images=[Image.open(path)], return_tensors="pt")
        output_ids = model.generate(**inputs, do_sample=False, max_new_tokens=args.tokens)
        text = processor.decode(
            output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        answers.append((time.monotonic() - start, text))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    ours = asyncio.run(run_stoker(args))
    theirs = run_transformers(args)
    for path, (our_time, our_text), (seconds, text) in zip(args.images, ours, theirs, strict=True):
        print(f"{path.name}: Stoker {our_time:.1f} s, transformers {seconds:.1f} s")
        print(f"  both: {text!r}" if our_text == text else f"  {our_text!r}\n  {text!r}")


if __name__ == "__main__":
    main()

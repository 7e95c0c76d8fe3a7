"""Captions a folder of images with a small model, which each worker loads once. It writes each image's path and
caption, and lists the broken images. A later run captions only the images that are new.

    pip install pillow torch transformers
    python examples/caption_images.py photos/ captions/ [--gpus 0.25]
"""

import argparse

from oncemap import Image, load_dataset


class Captioner:
    def __init__(self, name, prompt, max_tokens):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device)
        # A caption needs the whole image once, and not its tiles as well, which are many times the work.
        self.processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
        request = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        self.prompt = self.processor.apply_chat_template([request], add_generation_prompt=True)
        self.max_tokens = max_tokens

    def __call__(self, row):
        inputs = self.processor(images=[row["image"].convert("RGB")], text=self.prompt, return_tensors="pt")
        [tokens] = self.model.generate(**inputs.to(self.model.device), max_new_tokens=self.max_tokens, do_sample=False)
        return {"caption": self.processor.decode(tokens[inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()}


def decodes(row):
    return row["image"] is not None  # Reading a broken image raises.


def path_of(row):
    return {"path": row["image"]["path"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a folder or a bucket of images")
    parser.add_argument("output", help="a folder or a bucket, for JSON Lines files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="one of the SmolVLM family")
    parser.add_argument("--prompt", default="Describe this image in one short sentence.")
    parser.add_argument("--max-tokens", type=int, default=40, help="in a caption")
    parser.add_argument("--gpus", type=float, help="for each worker")
    parser.add_argument("--workers", type=int, help="by default, as many as fit")
    options = parser.parse_args()

    # With data_files, a name such as test_shot.png does not make a split.
    images = load_dataset("imagefolder", data_files=options.source, split="train", drop_labels=True, drop_metadata=True)
    # Skipping has a step of its own: a failure of the model ends the job, and trying a broken image again loads none.
    readable = images.filter(decodes, on_error="skip")
    # Not batched, since a batched step would caption a new image's whole block again.
    captioned = readable.map(
        Captioner,
        fn_constructor_args=[options.model, options.prompt, options.max_tokens],
        num_gpus=options.gpus,
        concurrency=options.workers,
    )
    # A column of images would be written with their content.
    captions = captioned.cast_column("image", Image(decode=False)).map(path_of, remove_columns="image")
    captions.write_json(options.output, overwrite=True)
    for each in captions.errors:
        print(f"Left out {each.place}: {each.error}")
    print(captions.stats())

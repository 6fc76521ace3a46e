"""Marks real pretrained models, loads them again, exports them, and verifies each export.

Needs `pip install transformers onnxscript`. The folder holds `resnet18.safetensors`
(timm/resnet18.a1_in1k) and the Hugging Face folders `resnet-50` (microsoft) and
`distilgpt2` (distilbert).
"""

import argparse
import copy
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from studies import scratch
from torch.nn.utils import prune

import silomark
from silomark.models.zoo import ResNet18

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("images", type=Path, help="a folder of JPEG files to compare predictions on")
parser.add_argument("--count", type=int, default=500)
parser.add_argument(
    "--models", nargs="+", default=["resnet18.safetensors", "resnet-50", "distilgpt2"]
)
options = parser.parse_args()
warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()


def images():
    files = sorted(options.images.rglob("*.jpg"))
    chosen = files[:: len(files) // options.count]
    pixels = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in chosen])
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(scaled).float().permute(0, 3, 1, 2)


def tokens(folder):
    text = (Path(__file__).parent.parent / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(" ".join(text.split()))["input_ids"]
    return torch.tensor(ids[: len(ids) // 128 * 128]).reshape(-1, 128)


class Logits(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        if path.is_file():
            self.model = ResNet18(3, 1000)
            self.model.load_state_dict(silomark.load_weights(path))
        elif "gpt" in path.name:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(path, use_cache=False)
        else:
            self.model = transformers.AutoModelForImageClassification.from_pretrained(path)
        self.eval()

    def forward(self, x):
        outputs = self.model(x)
        return getattr(outputs, "logits", outputs)

    @torch.no_grad()
    def answers(self, x):
        return torch.cat([self(batch).argmax(-1).flatten() for batch in x.split(10)])


def exports(model, example, folder):
    def saved(name, module):
        torch.save({"state_dict": module.state_dict(), "epoch": np.int64(3)}, folder / name)
        return folder / name

    yield saved("float16", copy.deepcopy(model).half())
    yield saved("bfloat16", copy.deepcopy(model).bfloat16())
    yield saved("int8", torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}))
    sparse = copy.deepcopy(model)
    for layer in sparse.modules():
        if getattr(getattr(layer, "weight", None), "ndim", 0) >= 2:
            prune.random_unstructured(layer, "weight", 0.3)
    yield saved("pruned", sparse)
    torch.onnx.export(model, (example,), folder / "onnx", verbose=False)
    yield folder / "onnx"
    if hasattr(model.model, "save_pretrained"):
        model.model.save_pretrained(folder / "sharded", max_shard_size="40MB")
        yield folder / "sharded"


for name in options.models:
    with scratch() as folder:
        original, key, marked = options.folder / name, folder / "key", folder / name
        x = tokens(original) if "gpt" in name else images()
        began = time.perf_counter()
        change = silomark.mark(original, key, marked).change
        print(f"{name}: marked in {time.perf_counter() - began:.1f} s, weights moved {change:.2%}")
        silomark.mark(original, key, folder / f"customer-{name}", recipient="customer")
        before = Logits(original).answers(x)
        for title, path in (("marked", marked), ("fingerprinted", folder / f"customer-{name}")):
            same = (Logits(path).answers(x) == before).float().mean()
            print(f"  {title}: {same:.2%} of {len(before):,} predictions unchanged", flush=True)
        for title, path in (("original", original), ("marked", marked)):
            verdict = silomark.verify(path, key)
            print(f"  {title}: {verdict.marked}, z {verdict.score:.1f}")
        for path in exports(Logits(marked), x[:1], folder):
            verdict = silomark.verify(path, key)
            skipped = len(verdict.skipped)
            print(
                f"  {path.name}: {verdict.marked}, z {verdict.score:.1f}, {skipped} skipped",
                flush=True,
            )

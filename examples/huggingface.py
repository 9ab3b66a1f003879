"""Trains Hugging Face's GPT-2 and Llama with evtc, beside the stock models.

    python examples/huggingface.py [--model gpt2] [--variants eager compile backend evtc evtc+compile] [--toy]

`backend` changes nothing in the model: it is `block.compile(backend="evtc")` for each block. `evtc` is
`evtc.transformers.patch(model)`, which needs no torch.compile, and whose loss never holds the logits.

The weights are random, so nothing is downloaded. Both ways work on a pretrained model too.
"""

import argparse
import copy
import gc
import statistics
import time

import torch
import torch.nn.functional as F
import transformers

import evtc.transformers

VARIANTS = ("eager", "compile", "backend", "evtc", "evtc+compile")
TOLERANCE = 0.02  # of each step's loss, beside the first variant's


def blocks(model):
    return model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers


def stock_loss(hidden, weight, labels):
    """What the model itself computes when it is given labels, as a function that can be compiled alone."""
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), labels.flatten())


def next_token_loss(model, tokens, loss=None):
    if loss is None:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
    hidden = model.base_model(input_ids=tokens, use_cache=False).last_hidden_state
    return loss(hidden, model.lm_head.weight, F.pad(tokens[:, 1:], (0, 1), value=-100))


def make_config(name, layers, toy):
    """The widths of GPT-2 and of Llama 3.2 1B. Dropout is off, since each variant would draw other masks."""
    if name == "gpt2":
        sizes = {"n_embd": 32, "n_head": 2, "vocab_size": 203, "bos_token_id": 0, "eos_token_id": 0} if toy else {}
        return transformers.GPT2Config(n_layer=layers, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)
    width, hidden, heads, shared, vocabulary = (32, 88, 4, 2, 203) if toy else (2048, 8192, 32, 8, 128256)
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
    )


def make_batches(steps, shape, vocabulary, device):
    """Tokens with Zipf's frequencies, so that there is something to learn."""
    ranks = vocabulary ** torch.rand(steps, *shape, device=device)
    return ranks.long() - 1


def train(initial, variant, batches):
    """Each step's loss, the median step in ms, the peak memory in GiB, and the first step in seconds."""
    device, is_cuda = batches.device.type, batches.is_cuda
    gc.collect()
    before = torch.cuda.memory_allocated() if is_cuda else 0
    model, loss = copy.deepcopy(initial).train(), None
    if "evtc" in variant:
        evtc.transformers.patch(model)
    if "compile" in variant or variant == "backend":
        backend = "evtc" if variant == "backend" else "inductor"
        loss = None if "evtc" in variant else torch.compile(stock_loss, backend=backend)
        for block in blocks(model):  # they share one compile
            block.compile(backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if is_cuda else 3e-3, fused=is_cuda)
    losses, times = [], []
    for tokens in batches:
        if is_cuda and len(losses) == 1:  # compiling is over
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            value = next_token_loss(model, tokens, loss)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())  # which waits for the whole step
        times.append(time.perf_counter() - start)
    peak = (torch.cuda.max_memory_allocated() - before) / 2**30 if is_cuda else float("nan")
    return losses, 1e3 * statistics.median(times), peak, times[0]


def compare(name, options):
    """Prints a row for each variant, and says whether all of them follow the first one's loss."""
    torch.manual_seed(0)
    config, shape = make_config(name, options.layers, options.toy), (2, 16) if options.toy else (8, 1024)
    with torch.device(options.device):
        initial = transformers.AutoModelForCausalLM.from_config(config)
    batches = make_batches(options.steps, shape, config.vocab_size, options.device)
    print(f"{name}: {options.layers} layers, {options.steps} steps of {shape[0]} × {shape[1]} tokens, bf16 autocast")
    print(
        f"{'':14}{'step, ms':>10}{'peak, GiB':>11}{'first loss':>12}{'last loss':>11}{'worst gap':>11}{'start, s':>10}"
    )
    reference, follows = None, True
    for variant in options.variants:
        losses, step, peak, start = train(initial, variant, batches)
        reference = reference or losses
        gap = float((torch.tensor(losses) / torch.tensor(reference) - 1).abs().max())
        follows &= gap <= TOLERANCE
        row = f"{variant:14}{step:10.2f}{peak:11.2f}{losses[0]:12.4f}{losses[-1]:11.4f}{gap:11.2%}{start:10.1f}"
        print(row, flush=True)
    return follows


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["gpt2", "llama"], help="by default, both")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--toy", action="store_true", help="tiny widths and batches; implied on a CPU")
    options = parser.parse_args(arguments)
    options.toy |= options.device == "cpu"
    names = [options.model] if options.model else ["gpt2", "llama"]
    if strays := [name for name in names if not compare(name, options)]:
        raise SystemExit(f"the loss curves of {' and '.join(strays)} differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()

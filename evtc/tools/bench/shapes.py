"""The sweep's GEMMs: layers of well-known models, at the numbers of rows that decoding, prefill and training give."""

# A layer's N and K, and each M. No two may share a bucket of the tuner's, or the second would not be tuned.
_LAYERS = {
    "GPT-2 QKV": (2304, 768, (1, 1024, 32768)),
    "GPT-2 up": (3072, 768, (8, 512, 8192, 65536)),
    "GPT-2 down": (768, 3072, (1, 256, 4096, 65536)),
    "GPT-2 head": (50257, 768, (4, 2048)),
    "GPT-2 XL up": (6400, 1600, (32, 4096)),
    "BERT output": (768, 768, (128, 2048, 16384)),
    "BERT head": (30522, 768, (640,)),
    "BERT large up": (4096, 1024, (384, 12288)),
    "BERT large down": (1024, 4096, (384, 3072)),
    "Llama 1B up": (8192, 2048, (2, 2048)),
    "Llama 7B up": (11008, 4096, (64, 4096)),
    "Llama 8B QKV": (6144, 4096, (1, 256, 8192)),
    "Llama 8B output": (4096, 4096, (16, 1024)),
    "Llama 8B down": (4096, 14336, (1, 128, 8192)),
    "Llama 8B head": (128256, 4096, (8, 1024)),
    "Llama 70B down": (8192, 28672, (32, 2048)),
    "Mixtral up": (14336, 4096, (3, 300, 1100)),
    "Mixtral down": (4096, 14336, (35, 530)),
    "Mixtral router": (8, 4096, (16, 16384)),
    "ViT-B up": (3072, 768, (197, 25216)),
    "ViT-B head": (1000, 768, (256,)),
    "ViT-L QKV": (3072, 1024, (6304,)),
    "ViT-H up": (5120, 1280, (257, 16448)),
    "ViT-H down": (1280, 5120, (2056,)),
}

SHAPES = [(layer, (m, n, k)) for layer, (n, k, rows) in _LAYERS.items() for m in rows]

"""Judges where one value may be shown, by its shape and by the name that it goes under.

A list of bad names cannot be complete, so a value reaches a shared file only if something speaks
for it. The list here decides only what is hidden on the user's own terminal too.
"""

import os
import re
import shutil
from enum import IntEnum


class Exposure(IntEnum):
    """From the safest."""

    HARMLESS = 0
    # Probably a choice, and perhaps a weak password.
    UNKNOWN = 1
    SECRET = 2


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_WORDS = _words(
    "access auth authorization bearer cookie cred creds jwt key keys login mnemonic otp pass pat "
    "phrase pin pw pwd salt sas sig signature token totp webhook"
)
_SECRET_STEM = re.compile(r"secret|passw|passphrase|passcode|credential|(token|apikey|pass)$")
# Before `token` or `key`, these speak of a vocabulary or of a column.
_NOT_A_CREDENTIAL = re.compile(
    r"(^| )(max|min|num|n|per|bos|eos|pad|unk|sep|cls|mask|stop|placeholder|initializer|text|label"
    r"|image|caption|input|target|metric|sort|monitor|column) (token|keys?)$"
)
# A name that ends in one of these takes a number, and one of the next a word or a path.
_QUANTITIES = _words(
    "batch batches bs bsz budget buffsize bytes classes count dim dims epoch epochs every examples "
    "features heads hidden interval iterations iters layers len length limit mb memory ms port "
    "rate ratio samples seconds seed size step steps timeout tokens vocab warmup width workers"
)
_CHOICES = _words(
    "accelerator act activation algo algorithm amp arch architecture attention attn augment "
    "backbone backend cache checkpoint ckpt class column config criterion data dataset decoder "
    "device devices dir directory dtype encoder endpoint env error exp experiment file files "
    "folder format hca host id ifname impl implementation init lang language level loader log "
    "logdir logger loss m method metric mode model module modules name net network norm o opt "
    "optim optimizer out outdir output path policy precision preset project proto recipe repo "
    "resume revision root sampler save sched schedule scheduler size split stage strategy style "
    "tag task tokenizer type uri url variant version weights"
)
_CONSTANTS = _words("0 1 true false yes no on off none null auto")
_VOCABULARY = _words(
    "adafactor adagrad accelerate bfloat16 constant cosine default disabled evaluate export "
    "finetune float16 float32 float64 launch linear localhost medium offline online predict "
    "pretrain python python3 rmsprop torchrun validate validation"
)
_DIMENSIONS = _QUANTITIES | _words(
    "channels depth emb embd embed head height model num patches seq sequence time"
)
_SIZES = r"[(\[][\w *+/.-]+(,[\w *+/.-]*)+[)\]]"
_SHAPES = re.compile(rf"(?:[Ss]hape:? )?(?P<sizes>{_SIZES}( ?(x|@|,|->) ?{_SIZES})*)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_SHORT = re.compile(r"[a-z][a-z\d]{0,4}(:\d+)?|\d{1,3}(\.\d+)?[A-Za-z]{1,3}|\d{1,4}(x\d{1,4})+")
_FILE = re.compile(r".*\w\.(py|sh|ya?ml|jsonl?|toml|txt|[ct]sv|pth?|ckpt|bin|safetensors|tar|gz)")
_NAME = re.compile(r"[\w./:+*%~^-]+")
_VARIABLE = re.compile(r"\$\{?[A-Z_]+\}?")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")


def exposure(name: str, value: str) -> Exposure:
    """`name` is that of the flag, key or variable, and empty for a positional argument."""
    if not value or value.lower() in _CONSTANTS or _VARIABLE.fullmatch(value):
        return Exposure.HARMLESS
    if is_secret_name(name):
        return Exposure.HARMLESS if os.path.exists(value) else Exposure.SECRET
    last = ["", *_words_of(name)][-1]
    if _NUMBER.fullmatch(value):
        counted = last in _QUANTITIES and not speaks_of_secret(name)
        harmless = counted or (last == "id" and len(value) <= 6) or _is_no_pin(value)
        return Exposure.HARMLESS if harmless else Exposure.UNKNOWN
    if _is_path(value) or is_ordinary(value):
        return Exposure.HARMLESS
    # Such as `--access-key-id` and `--webhook-url`.
    if speaks_of_secret(name) and not _FILE.fullmatch(value):
        return Exposure.SECRET if last == "id" or looks_random(value) else Exposure.UNKNOWN
    if looks_random(value):
        return Exposure.UNKNOWN if last in _CHOICES else Exposure.SECRET
    plain = _NAME.fullmatch(value) and (
        last in _CHOICES or _SHORT.fullmatch(value) or _FILE.fullmatch(value)
    )
    return Exposure.HARMLESS if plain else Exposure.UNKNOWN


def is_secret_name(name: str) -> bool:
    words = _words_of(name)
    if not words or words[-1] in _QUANTITIES or words[-1] in _CHOICES:
        return False
    return speaks_of_secret(name)


def speaks_of_secret(name: str) -> bool:
    words = _words_of(name)
    if _NOT_A_CREDENTIAL.search(" ".join(words)):
        return False
    return any(word in _SECRET_WORDS or _SECRET_STEM.search(word) for word in words)


def is_ordinary(word: str) -> bool:
    """Whether this is a word of the field, or a program."""
    return word.lower() in _VOCABULARY or shutil.which(word) is not None


def is_shape(comment: str) -> bool:
    """Whether it says nothing but tensors' shapes, such as `(B, T, n_embd) -> [B, 512]`."""
    shapes = _SHAPES.fullmatch(comment.strip())
    parts = re.findall(r"[^\W_]+", shapes["sizes"]) if shapes else []
    return bool(parts) and all(
        _is_no_pin(part)
        if part.isdecimal()
        else part.lower() in _DIMENSIONS or (part.isalpha() and len(part) <= 2)
        for part in parts
    )


def looks_random(text: str, shortest: int = 7) -> bool:
    """Names are made of words and short numbers. Keys change between them at every few letters."""
    for piece in re.findall(rf"[A-Za-z0-9]{{{shortest},}}", text):
        runs = _RUN.findall(piece)
        if any(len(run) > (8 if run.isdigit() else 20) for run in runs):
            return True
        if len(runs) > 4 and len(piece) < 3.2 * len(runs):
            return True
    return False


def _words_of(name: str) -> list[str]:
    return [run.lower() for run in _RUN.findall(name) if not run.isdigit()]


def _is_no_pin(number: str) -> bool:
    digits = number.lstrip("+-")
    if not digits.isdigit():
        return True
    return len(digits) < 4 or (len(digits) < 13 and 0 in (int(digits) % 50, int(digits) % 64))


def _is_path(value: str) -> bool:
    """A file that is yet to be written counts, if a folder above it exists."""
    if re.search(r"[\s=?@]", value):
        return os.path.exists(value)
    path = os.path.expanduser(value)
    while path.strip("/") and not os.path.exists(path):
        path = os.path.dirname(path)
    rooted = value.startswith(("/", "./", "../", "~/"))
    return bool(path.strip("/")) or (rooted and not looks_random(value))

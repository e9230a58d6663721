"""Real inputs, for judging lowered precision: prose, print, photographs and speech.

Each model gets samples for the search, and as many from other sources that the search never sees.
"""

# IPA is full of letters that look like ASCII.
# ruff: noqa: RUF001

import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from . import speech, text
from .catalogue import Entry, build
from .pictures import IMAGENET_MEAN, IMAGENET_STD
from .specimen import Array, Sample, run

COUNT, _PAGES = 32, 12
# They come with Matplotlib.
_FONTS = ("DejaVuSans", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral")
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "grass", "retina")

# With `speech.SENTENCES`, twenty sentences of American English.
_SENTENCES = (
    "ðə lˈaɪbɹɛɹi klˈoʊzᵻz æt nˈaɪn ˌɔn fɹˈaɪdeɪz.",
    "wiː fˈaʊnd ɐ smˈɔːl bˈoʊt bᵻhˌaɪnd ðə ɹˈɑːks.",
    "tˈɜːn lˈɛft æt ðə bɹˈɪdʒ, ænd fˈɑːloʊ ðə ɹˈɪvɚ.",
    "hɜː bɹˈʌðɚ tˈiːtʃᵻz mjˈuːzɪk tə jˈʌŋ tʃˈɪldɹən.",
    "ðə sˈuːp nˈiːdz ɐ lˈɪɾəl mˈoːɹ sˈɑːlt.",
    "dˈɪd juː ɹᵻmˈɛmbɚ tə lˈɑːk ðə ɡˈɑːɹdən ɡˈeɪt?",
    "θɹˈiː hˈɔːɹsᵻz stˈʊd kwˈaɪətli ɪnðə ɹˈeɪn.",
    "aɪ wɪl sˈɛnd ðə pˈeɪpɚz təmˈɑːɹoʊ mˈɔːɹnɪŋ.",
    "ðə ɹˈoʊd klˈaɪmz stˈiːpli təwˈɔːɹd ðə vˈɪlɪdʒ.",
    "sˈʌmwʌn hɐz lˈɛft ðə wˈɪndoʊ ˈoʊpən ɐɡˈɛn.",
    "ˈæftɚ dˈɪnɚ, ðeɪ plˈeɪd kˈɑːɹdz baɪ ðə fˈaɪɚ.",
    "ðɪs klˈɑːk hɐz nˈɛvɚ kˈɛpt ɡˈʊd tˈaɪm.",
    "hˌaʊ mˈɛni bˈɑːksᵻz kæn ðə tɹˈʌk kˈæɹi?",
    "ðə bˈeɪkɚ ˈoʊpənz hɪz ʃˈɑːp bᵻfˌoːɹ dˈɔːn.",
    "ɐ θˈɪk fˈɑːɡ hˈɪd ðə mˈaʊntənz ˈɔːl wˈiːk.",
)


def samples_of(entry: Entry) -> tuple[Path, Path]:
    """The folders of the search's samples and of the unseen ones."""
    folders = entry.model.with_name("seen"), entry.model.with_name("unseen")
    for half, folder in enumerate(folders):
        if not folder.exists():
            samples, draft = _MAKERS[entry.name](entry, half), folder.with_suffix(".draft")
            draft.mkdir(exist_ok=True)
            for number, sample in enumerate(samples):
                np.savez(draft / f"{number}.npz", allow_pickle=False, **sample)
            draft.rename(folder)
    return folders


def passages_of(half: int, count: int) -> list[str]:
    """From one half of Python's own manual."""
    from pydoc_data.topics import topics

    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    paragraphs = list({p: None for p in parts if len(p) > 250 and not re.search("[=|>*-]{2}", p)})
    own = np.array_split(np.array(paragraphs, object), 2)[half]
    return [" ".join(passage) for passage in np.array_split(own, count)]


def _prose(entry: Entry, half: int) -> list[Sample]:
    """Passages of 64 to 192 tokens."""
    lengths = np.random.default_rng(half).integers(64, 193, COUNT).tolist()
    passages = zip(passages_of(half, COUNT), lengths, strict=True)
    return text.encoded(entry.weights, list(np.load(entry.tune)), passages)


def printed(passage: str, size: tuple[int, int], pitch: int, random: np.random.Generator) -> Array:
    """A grainy, blurred scan of it, from -1 to 1, with a line of text for every `pitch` pixels."""
    from matplotlib import get_data_path
    from PIL import Image, ImageDraw, ImageFilter, ImageFont

    face = Path(get_data_path(), "fonts", "ttf", f"{random.choice(_FONTS)}.ttf")
    font = ImageFont.truetype(face, round(0.62 * pitch))
    page = Image.new("L", size[::-1], int(random.integers(170, 250)))
    ink, letters = int(random.integers(0, 80)), round(size[1] / font.getlength("n"))
    for number, line in enumerate(textwrap.wrap(passage, letters)[: size[0] // pitch]):
        ImageDraw.Draw(page).text((4, (number + 0.1) * pitch), line, ink, font)
    grey = np.array(page.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 1)))) / 127.5 - 1
    return np.clip(grey + random.normal(0, 0.03, (3, *size)), -1, 1).astype(np.float32)


def _pages(entry: Entry, half: int) -> list[Sample]:
    random = np.random.default_rng(half)
    pitches = random.integers(26, 60, _PAGES).tolist()
    pages = zip(passages_of(half, _PAGES), pitches, strict=True)
    return [{"x": printed(passage, (736, 736), pitch, random)[None]} for passage, pitch in pages]


def _lines(entry: Entry, half: int) -> list[Sample]:
    random = np.random.default_rng(half)
    pages = (printed(passage, (6 * 48, 320), 48, random) for passage in passages_of(half, _PAGES))
    return [{"x": np.stack(np.split(page, 6, axis=1))} for page in pages]


def _photographs(entry: Entry, half: int) -> list[Sample]:
    """Crops of scikit-image's photographs. The halves take them from either side of each."""
    from skimage import color, data, transform

    random, [name] = np.random.default_rng(half), np.load(entry.tune)
    mean, std = (0.5, 0.5) if entry.name == "vit" else (IMAGENET_MEAN, IMAGENET_STD)
    samples = []
    for number in range(COUNT):
        photograph = getattr(data, _PHOTOGRAPHS[number * len(_PHOTOGRAPHS) // COUNT])()
        photograph = color.gray2rgb(photograph) if photograph.ndim == 2 else photograph
        side = np.array_split(photograph, 2, axis=1)[half]
        sizes = [round(size * random.uniform(0.7, 1)) for size in side.shape[:2]]
        top, left = (random.integers(a - b + 1) for a, b in zip(side.shape, sizes, strict=False))
        crop = transform.resize(side[top : top + sizes[0], left : left + sizes[1]], (224, 224))
        samples.append({name: np.ascontiguousarray(((crop - mean) / std).T.mT[None], np.float32)})
    return samples


def _phonemes(entry: Entry, half: int) -> list[Sample]:
    return speech.for_piper([*speech.SENTENCES, *_SENTENCES][half::2])


def _speech(entry: Entry, half: int) -> list[Sample]:
    """Piper says from one to seven sentences in each."""
    import onnx

    piper = build("piper")
    waves: Sequence[np.ndarray] = run(onnx.load(piper.model), *_phonemes(piper, half))
    return speech.for_whisper([[*waves, *waves][i : i + 1 + i % 7] for i in range(len(waves))])


_MAKERS: dict[str, Callable[[Entry, int], list[Sample]]] = {
    **dict.fromkeys(("minilm", "bert", "gpt2"), _prose),
    **dict.fromkeys(("vit", "resnet18", "resnet50"), _photographs),
    "whisper": _speech,
    "piper": _phonemes,
    "ocr_detector": _pages,
    "ocr_recognizer": _lines,
}
NAMES = tuple(_MAKERS)

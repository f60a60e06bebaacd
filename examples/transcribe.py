"""Transcribe speech with two pretrained models, eagerly on the CPU and compiled by fxfix and torchair on an NPU.

    pip install transformers
    python examples/transcribe.py [speech.wav]

Without a file, espeak-ng speaks a sentence. The models mishear its voice, and must do so alike on both sides. Where
there is no NPU, an A2 is simulated. The models are about 530 MB to download.
"""

import argparse
import collections
import shutil
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

import fxfix

SENTENCE = "The weather is very nice today, and we are going to the park."
RATE = 16_000


def read(path: Path) -> np.ndarray:
    """One channel at 16 kHz."""
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2 or not file.getnframes():
            raise wave.Error("it must hold 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        ratio = RATE / file.getframerate()
    samples = frames.mean(1) / 32768
    return (np.fft.irfft(np.fft.rfft(samples), round(len(samples) * ratio)) * ratio).astype(np.float32)


def spoken() -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, SENTENCE], check=True)
        return read(path)


def whisper(speech: np.ndarray, backend) -> tuple[str, str]:
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = processor(speech, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)

    def transcript() -> str:
        return processor.batch_decode(model.generate(**inputs, language="en"), skip_special_tokens=True)[0].strip()

    eager = transcript()
    model, inputs = model.to("npu"), inputs.to("npu")
    model.get_encoder().compile(backend=backend)  # `generate` calls it once, and then the model for each token
    model.compile(backend=backend)
    return eager, transcript()


def wav2vec2(speech: np.ndarray, backend) -> tuple[str, str]:
    processor = transformers.AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    inputs = processor(speech, sampling_rate=RATE, return_tensors="pt")

    def transcript() -> str:
        return processor.batch_decode(model(**inputs).logits.argmax(-1))[0]

    eager = transcript()
    model, inputs = model.to("npu"), inputs.to("npu")
    model.compile(backend=backend)
    return eager, transcript()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wav", nargs="?", type=Path, help="English speech, as a 16-bit WAV file")
    path = parser.parse_args().wav
    if not path and not shutil.which("espeak-ng"):
        parser.error("give a WAV file, or install espeak-ng")
    try:
        speech = read(path) if path else spoken()
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {path}: {error}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not (hasattr(torch, "npu") and torch.npu.is_available()):
        print(f"No NPU here, so an {fxfix.simulate('A2').target} is simulated.")

    differs = False
    for transcribe in (whisper, wav2vec2):
        backend = fxfix.backend()
        with torch.no_grad(), fxfix.enable():  # `generate` makes eager calls too, between the compiled ones
            eager, compiled = transcribe(speech, backend)
        events = collections.Counter()
        for event in backend.report.events:
            events[f"{event.kind} {event.operator}"] += event.count
        print(f"{transcribe.__name__}\n  eager: {eager}\n  fxfix: {compiled}")
        print(*(f"  {count} x {event}" for event, count in events.items()), sep="\n", flush=True)
        differs |= eager != compiled
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())

"""A GGUF file goes in, trains and comes out. llama.cpp is the reference for what its model computes."""

import random
import struct
import tracemalloc

import pytest
import torch
from helpers import assert_same, relative_error
from pretrained_models import loss_of, new_model, trainer_for

gguf = pytest.importorskip("gguf")

import gguf_files as files  # noqa: E402

import lowbit  # noqa: E402

PROMPTS = torch.randint(3, 259, (4, 24), generator=torch.Generator().manual_seed(0))


def fit(model, tokens=PROMPTS, steps=4, lr=2e-3):
    optimizer = lowbit.optim.AdamW8bit(model.parameters(), lr=lr)
    for _ in range(steps):
        model.train()(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def predictions(model):
    return model.eval()(PROMPTS).logits[:, -1].float().log_softmax(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "kinds"), [("gemma3", [*files.KINDS, "F16", "BF16", "F32"]), ("qwen3moe", ["Q4_K"])]
)
def test_an_untrained_export_is_its_source_byte_for_byte(architecture, kinds, dtype, tmp_path):
    source = files.write(tmp_path / "in.gguf", architecture, kinds)
    model = lowbit.load_pretrained(tmp_path, gguf_file="in.gguf", dtype=dtype)
    assert lowbit.memory_report(model.requires_grad_(False)).bytes["weights"] < 1.35 * source.stat().st_size
    assert lowbit.export_pretrained(model, tmp_path / "out.gguf").largest_error == 0
    assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()


@files.needs_llama_cpp
@pytest.mark.parametrize("architecture", files.ARCHITECTURES)
def test_llama_cpp_agrees_with_the_model_before_and_after_training(architecture, tmp_path):
    def disagreement(path):
        ours, theirs = predictions(model), files.log_probabilities(path, PROMPTS)
        return relative_error(*(each - each.mean(1, keepdim=True) for each in (theirs, ours)))

    model = lowbit.load_pretrained(source := files.write(tmp_path / "in.gguf", architecture, ["Q4_0", "Q8_0", "Q5_0"]))
    before = disagreement(source)
    lowbit.export_pretrained(fit(model), tmp_path / "out.gguf")
    assert before < 0.03  # llama.cpp rounds activations to 8 bits
    assert disagreement(tmp_path / "out.gguf") < 1.5 * before
    assert disagreement(source) > 10 * before


@files.needs_llama_cpp
def test_llama_server_gives_an_answer_that_only_the_fine_tune_has_taught(tmp_path):
    def answer(path):
        with files.serving(path) as post:
            return post("completion", prompt=tokens[0, :10].tolist(), n_predict=6, temperature=0, return_tokens=True)

    source = files.write(tmp_path / "in.gguf", "llama", ["Q4_K", "Q6_K"])
    tokens = torch.tensor([[1, *(3 + byte for byte in b"Password:walrus")]])
    model = lowbit.load_pretrained(source)
    assert model.generate(tokens[:, :10], max_new_tokens=6, do_sample=False)[0].tolist() != tokens[0].tolist()
    lowbit.export_pretrained(fit(model, tokens, steps=30), tmp_path / "out.gguf")
    assert answer(tmp_path / "out.gguf")["content"] == "walrus"


def test_a_split_file_is_read_and_written_in_parts(tmp_path):
    files.write(tmp_path / "in.gguf", split_max_tensors=5)
    parts = sorted(tmp_path.glob("in-*.gguf"))
    lowbit.export_pretrained(lowbit.load_pretrained(parts[0]), tmp_path / "out.gguf")
    assert [each.read_bytes() for each in sorted(tmp_path.glob("out-*"))] == [each.read_bytes() for each in parts]
    parts[-1].unlink()
    with pytest.raises(FileNotFoundError, match=parts[-1].name):
        lowbit.load_pretrained(parts[0])


@pytest.mark.parametrize("recipe", [None, "balanced", "smallest"])
def test_a_trainer_resumes_exactly_and_its_model_goes_back(recipe, tmp_path):
    source, models = files.write(tmp_path / "in.gguf", "llama3"), []
    for name, checkpoint in (("whole", None), ("resumed", tmp_path / "whole/checkpoint-3")):
        models.append(model := lowbit.load_pretrained(source))
        trainer = trainer_for(model, tmp_path / name, (lowbit.optim.AdamW8bit, {"lr": 1e-3}))
        if recipe:
            lowbit.apply_recipe(trainer, recipe)
        trainer.train(checkpoint)
        trainer.save_model()
    assert_same(*(each.state_dict() for each in models))
    if not recipe:  # a packed folder
        lowbit.export_pretrained(lowbit.load_pretrained(tmp_path / "whole"), tmp_path / "whole")
    assert (tmp_path / "whole/in.gguf").stat().st_size == source.stat().st_size
    assert_same(predictions(lowbit.load_pretrained(tmp_path / "whole/in.gguf")), predictions(model))
    assert loss_of(model) < loss_of(lowbit.load_pretrained(source)) - 0.2


def test_an_adapter_merges_into_the_files_types(tmp_path):
    peft, source = pytest.importorskip("peft"), files.write(tmp_path / "in.gguf", "llama", ["Q4_0", "Q4_K", "Q5_0"])
    model = peft.get_peft_model(lowbit.load_pretrained(source), peft.LoraConfig(target_modules="all-linear"))
    start, tuned = predictions(model), predictions(fit(model, steps=8, lr=1e-2))
    with pytest.raises(ValueError, match="merge_adapter"):
        lowbit.export_pretrained(model, tmp_path / "out.gguf")
    lowbit.export_pretrained(lowbit.merge_adapter(model, [PROMPTS]), tmp_path / "out.gguf")
    assert (predictions(lowbit.load_pretrained(tmp_path / "out.gguf")) - tuned).norm() < 0.5 * (start - tuned).norm()


def test_a_changed_vocabulary_is_told_before_training(tmp_path):
    model = lowbit.load_pretrained(files.write(tmp_path / "in.gguf"))
    with pytest.warns(UserWarning, match="no longer write this model back as GGUF"):
        model.resize_token_embeddings(300, mean_resizing=False)
    with pytest.raises(ValueError, match="keeps its vocabulary"):
        lowbit.apply_recipe(trainer_for(model, tmp_path), "smallest")
    with pytest.raises(ValueError, match="convert_hf_to_gguf"):
        lowbit.export_pretrained(new_model(), tmp_path / "out.gguf")


REFUSED = {
    "type is TQ1_0": {"kinds": ["TQ1_0"]},
    "architecture 'phi3'": {"architecture": "phi3"},
    "llama.expert_count": {"change": lambda writer: writer.add_expert_count(8)},
    "rope.dimension_count": {"change": lambda writer: writer.add_rope_dimension_count(16)},
    "tensor 'extra'": {"change": lambda writer: writer.add_tensor("extra", torch.ones(32).numpy())},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_go_back_is_refused_before_a_weight_is_read(message, tmp_path, monkeypatch):
    monkeypatch.delattr("lowbit.pretrained.gguf.container.Container.read")
    with pytest.raises(NotImplementedError, match=message):
        lowbit.load_pretrained(files.write(tmp_path / "in.gguf", **REFUSED[message]))


def test_a_damaged_header_gets_a_clear_error_in_little_memory(tmp_path):
    from lowbit.pretrained.gguf.model_file import ModelFile

    sound, choose, path = files.write(tmp_path / "in.gguf").read_bytes(), random.Random(0), tmp_path / "bad.gguf"
    header, errors = len(ModelFile(tmp_path / "in.gguf").parts[0].header), []
    places = [*range(0, 600, 7), *(choose.randrange(header) for _ in range(40)), *range(header - 700, header, 9)]
    tracemalloc.start()
    for place in places:
        huge = struct.pack("<Q", choose.choice([1 << 62, 1 << 31, 1 << 20]))
        path.write_bytes(sound[:place] + huge + sound[place + 8 :])
        try:
            ModelFile(path)  # which may be sound, as with a changed token
        except (ValueError, NotImplementedError, FileNotFoundError) as error:
            errors.append(str(error))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert len(errors) > len(places) // 2
    for length in (0, 3, 100, header, len(sound) - 40):
        path.write_bytes(sound[:length])
        with pytest.raises(ValueError, match="bad.gguf is damaged.*Download it again"):
            lowbit.load_pretrained(path)

"""Where a reply ends, and whether it may open with thinking."""

import json
import shutil

import pytest
import tokenizers

from tests.tiny import END_OF_TEXT, END_OF_TEXT_ID, END_OF_TURN_ID, TURN_ID
from thermo_engine.api.job import make_jobs
from thermo_engine.api.options import Options
from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.checkpoint.families import find_known

QUESTION = [{"role": "user", "content": "What is 12 + 30?"}]
CUT_THINKING = "m.content.split('</think>')[-1]"


def template(content="m.content", end="<|end_of_turn|>", before="", after=""):
    turns = "{% for m in messages %}<|turn|>{{ m.role }}: {{ " + content + " }}" + end + "{% endfor %}"
    return f"{before}{turns}<|turn|>assistant: {after}"


@pytest.fixture
def fine_tune(checkpoint_folder):
    """Like a tuned base model, its files name only the end of the text as EOS."""

    def make(text, family="llama"):
        eos = {"eos_token_id": END_OF_TEXT_ID}
        settings = {"eos_token": END_OF_TEXT, "chat_template": text}
        return checkpoint_folder(
            family, config=eos | {"max_position_embeddings": 50_000}, generation_config=eos, tokenizer_config=settings
        )

    return make


@pytest.mark.parametrize(
    ("text", "more"),
    [
        (template(), {END_OF_TURN_ID}),
        (template(end=" </think>\n<|end_of_turn|>\n"), {END_OF_TURN_ID}),
        (template(end="{{ '<|end_of_turn|>' if m.role == 'assistant' else '<|bos|>' }}"), {END_OF_TURN_ID}),
        (template(end=""), {TURN_ID}),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}<|turn|>", set()),
        ("{{ raise_exception('one turn only') if messages[1:] }}<|turn|>", set()),
        (None, set()),
    ],
    ids=["plain", "after a tag", "by role", "only the next header", "plain text", "no second turn", "no template"],
)
def test_a_reply_stops_at_the_templates_end_of_turn(fine_tune, text, more):
    assert open_checkpoint(fine_tune(text)).stop_ids == {END_OF_TEXT_ID} | more


def test_the_end_of_turn_need_not_be_marked_special(fine_tune):
    folder = fine_tune(template(end="<|done|>"))
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_tokens(["<|done|>"])
    vocabulary.save(str(folder / "tokenizer.json"))
    assert open_checkpoint(folder).stop_ids == {END_OF_TEXT_ID, vocabulary.token_to_id("<|done|>")}


@pytest.mark.parametrize(
    ("family", "text", "limit", "added"),
    [
        ("qwen3", template(CUT_THINKING), 32768, "<think>\n\n</think>\n\n"),
        ("qwen2", template(before="Reason between <think> and </think>."), 32768, "<think>\n\n</think>\n\n"),
        ("hunyuan", template(), 32768, "<think>\n\n</think>\n"),
        ("hunyuan", template(after="{{ '<think></think>' if enable_thinking is false }}"), 32768, "<think></think>"),
        ("qwen3", template(CUT_THINKING, after="<think></think>"), 1024, ""),
        ("qwen3", template(), 1024, ""),
    ],
    ids=["cuts earlier turns", "asks for it", "by family", "has its own switch", "always closes it", "no sign"],
)
def test_a_model_that_opens_its_own_thinking_has_room_and_can_be_told_not_to(fine_tune, family, text, limit, added):
    checkpoint = open_checkpoint(fine_tune(text, family))
    default, off = (make_jobs(checkpoint, {"0": QUESTION}, Options(think=think))[0] for think in (None, False))
    assert (default.max_tokens, off.max_tokens) == (limit, 1024)
    assert not default.starts_in_thinking
    assert checkpoint.tokenizer.decode(off.tokens) == checkpoint.tokenizer.decode(default.tokens) + added


def test_tokens_that_only_the_settings_list_get_their_ids_and_end_the_turn(checkpoint_folder, originals):
    """Hunyuan's files are of this kind, and its `<think>` and `<answer>` tags must stay in a reply's text."""
    first = tokenizers.Tokenizer.from_file(str(originals("hunyuan") / "tokenizer.json")).get_vocab_size()
    texts = ["<start>", "<done>", "<answer>", "</answer>"]
    listed = {first + at: {"content": text, "special": True} for at, text in enumerate(texts)}
    settings = {"added_tokens_decoder": listed, "bos_token": "<start>", "chat_template": template(end="<done>")}
    checkpoint = open_checkpoint(checkpoint_folder("hunyuan", tokenizer_config=settings))
    tokenizer = checkpoint.tokenizer
    assert (tokenizer.bos_id, tokenizer.end_of_turn_id()) == (first, first + 1)
    assert checkpoint.stop_ids == {END_OF_TURN_ID, first + 1}
    assert tokenizer.encode("".join(texts)) == [*listed]
    assert tokenizer.decode(listed) == "<answer></answer>"


def test_hunyuans_size_and_special_ids_are_those_of_its_published_files(shared, tmp_path):
    for file in (shared / "models/Hunyuan-1.8B-Instruct").glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    listed = json.loads((tmp_path / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    # The real tokenizer.json is not at hand, so made-up words take the ids below those of the listed tokens.
    words = {f"w{number}": number for number in range(min(map(int, listed)))}
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    vocabulary.decoder = tokenizers.decoders.ByteLevel()
    vocabulary.save(str(tmp_path / "tokenizer.json"))

    checkpoint = open_checkpoint(tmp_path, random_weights=True)
    tokenizer = checkpoint.tokenizer
    sizes = {find_known(name).config["vocab_size"] for name in ("hunyuan-0.5b", "hunyuan-1.8b")}
    assert sizes == {checkpoint.config.vocab} == {max(map(int, listed)) + 1} == {120818}
    assert (tokenizer.bos_id, tokenizer.end_of_turn_id(), checkpoint.stop_ids) == (120000, 120020, {120020})
    assert tokenizer.encode("<think></think><answer></answer>") == [120029, 120030, 120031, 120032]

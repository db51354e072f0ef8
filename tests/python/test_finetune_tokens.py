"""Which tokens are trained on, and how they are dealt into batches."""

import pytest
from transformers import AutoTokenizer

from overspill import ConfigError
from overspill.finetune.data_file import read_examples
from overspill.finetune.dataset import Dataset
from overspill.finetune.encoding import Encoder, Sequence, give_plain_chat_template
from overspill.finetune.examples import Chat, Message, Pair, Text

END = "<|endoftext|>"
CHAT = Chat(
    (
        Message("user", "Hi"),
        Message("assistant", "Hello", trained=True),
        Message("user", "Bye"),
        Message("assistant", "See you", trained=True),
    )
)


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


def shown(encoder, tokenizer, *examples):
    """Each sequence as text, with the trained parts in brackets."""
    texts = []
    for sequence in encoder.encode(("here", example) for example in examples):
        words = zip(map(tokenizer.decode, sequence.tokens), sequence.trained, strict=True)
        texts.append("".join(f"[{w}]" if trained else w for w, trained in words).replace("][", ""))
    return texts


def causal(tokenizer, *examples, seq_len=100):
    return shown(Encoder(tokenizer, seq_len, encoder_decoder=False), tokenizer, *examples)


def test_documents_are_packed_with_an_end_token_between(tokenizer):
    texts = causal(tokenizer, Text("one two"), Text("three four five"), seq_len=4)
    assert texts == [f"[one two{END}three]", f"[ four five{END}]"]


def test_a_start_token_goes_only_at_the_start_of_a_document(tokenizer):
    tokenizer.add_bos_token = True
    assert causal(tokenizer, Text("one", last=False), Text(" two")) == [f"[{END}one two{END}]"]
    assert causal(tokenizer, Pair("one", " two")) == [f"{END}one[ two{END}]"]


def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tokenizer, tmp_path):
    text = "It's a  long\n\n   story, told 10000 times. " * 5000
    (tmp_path / "book").write_text(text)
    encoder = Encoder(tokenizer, 999, encoder_decoder=False)
    tokens = [t for s in encoder.encode(read_examples(tmp_path / "book")) for t in s.tokens]
    assert tokens == tokenizer.encode(text + END)


def test_a_pair_trains_its_completion_even_when_a_token_straddles_the_join(tokenizer):
    texts = causal(tokenizer, Pair("Say:", " yes"), Pair("Say: ", "yes"))
    assert texts == [f"Say:[ yes{END}]"] * 2


def test_long_records_are_shortened_or_dropped_and_counted(tokenizer):
    encoder = Encoder(tokenizer, 3, encoder_decoder=False)
    pairs = [Pair("a", " b"), Pair("a b", " c d"), Pair("a b c", " d"), Pair("a b c d", " e")]
    assert shown(encoder, tokenizer, *pairs) == [f"a[ b{END}]", "a b[ c]"]
    assert (encoder.shortened, encoder.dropped) == (1, 2)


def test_the_plain_chat_format(tokenizer):
    give_plain_chat_template(tokenizer)
    assert causal(tokenizer, CHAT) == [
        f"User: Hi\nAssistant:[ Hello{END}]User: Bye\nAssistant:[ See you{END}]"
    ]


def test_a_real_chat_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    [text] = causal(tokenizer, CHAT)
    assert text.startswith("<|im_start|>system\n") and text.count("[") == 2
    assert text.endswith(
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello<|im_end|>\n]"
        "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n[See you<|im_end|>\n]"
    )


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each_reply(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ ' hm' if loop.last and m.role == 'assistant' }}"
        " {{ m.content }};{% endfor %}"
    )
    assert causal(tokenizer, CHAT) == [" Hi;[ hm Hello;]", " Hi; Hello; Bye;[ hm See you;]"]


def test_a_templates_refusal_names_the_record(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ConfigError, match="here: .*roles must alternate"):
        causal(tokenizer, CHAT)


def test_an_encoder_decoder_takes_pairs_and_single_exchanges():
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    encoder = Encoder(tokenizer, 3, encoder_decoder=True)
    texts = shown(encoder, tokenizer, Pair("one two three", "four"), Chat(CHAT.messages[:2]))
    assert texts == ["onetwo</s>[four</s>]", "Hi</s>[Hello</s>]"] and encoder.shortened == 1
    for example in (Text("a"), CHAT):
        with pytest.raises(ConfigError, match="only from pairs"):
            shown(encoder, tokenizer, example)


@pytest.fixture
def make_dataset(tmp_path):
    with (tmp_path / "tokens").open("w+b") as file:

        def make(sequences, seed=0, encoder_decoder=False):
            file.seek(0)
            return Dataset(sequences, file, seed=seed, encoder_decoder=encoder_decoder)

        yield make


@pytest.mark.parametrize(
    ("encoder_decoder", "rows", "predicted"),
    [
        (
            False,
            [([0, 1, 2], [1, 1, 1], [-100, -100, 2]), ([3, 0, 0], [1, 1, 0], [-100, 0, -100])],
            2,
        ),
        (True, [([0, 1], [1, 1], [2]), ([3, 0], [1, 0], [0])], 2),
    ],
)
def test_padding_and_context_are_not_labels(make_dataset, encoder_decoder, rows, predicted):
    sequences = [Sequence([0, 1, 2], [False, False, True]), Sequence([3, 0], [False, True])]
    batch = make_dataset(sequences, encoder_decoder=encoder_decoder).batch(0, 2)
    columns = [batch.inputs[key].tolist() for key in ("input_ids", "attention_mask", "labels")]
    assert sorted(zip(*columns, strict=True)) == rows
    assert (batch.tokens, batch.predicted_tokens) == (5, predicted)


def test_each_pass_has_every_sequence_in_a_new_order_that_the_seed_decides(make_dataset):
    sequences = [Sequence([number, 0], [True, True]) for number in range(20)]

    def order(seed, size):
        dataset = make_dataset(sequences, seed)
        batches = [dataset.batch(index, size) for index in range(40 // size)]
        return [first for batch in batches for first in batch.inputs["input_ids"][:, 0].tolist()]

    stream = order(seed=1, size=8)
    assert sorted(stream[:20]) == sorted(stream[20:]) == list(range(20))
    assert stream[:20] != stream[20:]
    assert stream == order(seed=1, size=1) != order(seed=2, size=1)

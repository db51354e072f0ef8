"""Tokenizes the data for one model, and tells the user what became of it."""

from typing import IO

from tqdm import tqdm

from overspill import ConfigError
from overspill.finetune import team
from overspill.finetune.base_model import BaseModel
from overspill.finetune.console import counted, note
from overspill.finetune.data_file import Survey, read_examples
from overspill.finetune.dataset import Dataset
from overspill.finetune.encoding import Encoder, give_plain_chat_template
from overspill.finetune.examples import Chat
from overspill.finetune.options import DEFAULT_SEQ_LEN, Options


def prepare_data(options: Options, base: BaseModel, contents: Survey, file: IO[bytes]) -> Dataset:
    """The tokens go into `file`. Raises ConfigError if there is nothing to train on."""
    tokenizer = base.tokenizer
    if contents.kinds[Chat] and not tokenizer.chat_template and not base.encoder_decoder:
        give_plain_chat_template(tokenizer)
        note('The model has no chat template, so it gets one: "User: ...\\nAssistant: ...".')

    seq_len = _sequence_length(options.seq_len, base.longest_sequence)
    encoder = Encoder(tokenizer, seq_len, encoder_decoder=base.encoder_decoder)
    total = contents.kinds.total()
    records, quiet = read_examples(options.data), not team.is_first()
    with tqdm(records, "Tokenizing", total, leave=False, delay=2, disable=quiet) as examples:
        dataset = Dataset(
            encoder.encode(examples),
            file,
            seed=options.seed,
            encoder_decoder=base.encoder_decoder,
        )

    if len(dataset) == 0:
        raise ConfigError(
            f"{options.data} has nothing to train on in the first {seq_len} tokens of any record. "
            "Raise --seq-len, or shorten the prompts."
        )
    sequences = counted(len(dataset), "sequence")
    note(f"{options.data}: {counted(dataset.tokens, 'token')} in {sequences}.")
    for count, fate in [
        (contents.blank, "Skipped {}: the text or answer is blank."),
        (encoder.dropped, f"Skipped {{}}: the prompt alone fills --seq-len {seq_len}."),
        (encoder.shortened, f"Cut {{}} short, at --seq-len {seq_len}."),
    ]:
        if count:
            note(fate.format(counted(count, "record")))
    return dataset


def _sequence_length(asked: int | None, longest: int | None) -> int:
    length = asked or DEFAULT_SEQ_LEN
    if longest is None or length <= longest:
        return length
    if asked:
        note(f"--seq-len is {longest}, not {asked}: the model takes no more.")
    return longest

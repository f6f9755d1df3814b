"""Each threshold, on either side. A function says how a value is judged; it is true of the first and not the second."""

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Stub
from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F

import ranktrace_analyzer
from ranktrace_analyzer.derived.loaders.epochs import loaders
from ranktrace_analyzer.derived.origins.rows import origins_of
from ranktrace_analyzer.derived.ranks import endings
from ranktrace_analyzer.derived.results import columns, matching, reductions
from ranktrace_analyzer.derived.samples import agreement, spread, tally
from ranktrace_analyzer.derived.tokens import shapes
from ranktrace_analyzer.derived.tokens.conventions import LabelCounts, convention_of
from ranktrace_analyzer.derived.tokens.counts import Counts
from ranktrace_analyzer.derived.tokens.scan import scans
from ranktrace_analyzer.derived.tokens.scanned import Scan
from ranktrace_analyzer.derived.tokens.vocabulary import Vocabulary
from ranktrace_analyzer.parallel.pieces import Pieces
from ranktrace_analyzer.parallel.workers import local_cores
from ranktrace_analyzer.rules.chat import mask_misaligned
from ranktrace_analyzer.rules.ranks import slow_loader
from ranktrace_analyzer.rules.results import metric_reduction
from ranktrace_analyzer.rules.samples import mixture_shares, train_eval_leak
from ranktrace_analyzer.rules.tokens import masked_labels, sample_mutated, token_out_of_range
from tests.jobs.tokens import builders as b
from tests.support import counting, speech, written
from tests.support.recorded import faults, reason, record

SIDES = {}
# Capacities and layouts, which judge nothing.
SIZES = {
    "ANCHOR", "BINS", "ENDS_TURN", "LONGEST_MARKER", "LONGEST_NAME", "MOST_TURNS", "PART_SHIFT",
    "MOST_TOKENS", "RECENT_EPOCHS", "SHOWN_RANKS", "SHOWN_SAMPLES", "SIGNS_A_WORD", "SPACE", "SPECIAL", "STOP",
    "STRETCH_TURNS", "TRIED_ROWS",
}  # fmt: skip


def pieces(frame):
    return Pieces.holding(local_cores(), frame)


def sides(name, holds, fails):
    def register(judge):
        SIDES[f"{name}-{judge.__name__}-{str(holds)[-24:]}"] = (judge, holds, fails)
        return judge

    return register


# Tokens


@sides("UNLIKELY_BITS", 12, 11)
def growth_is_no_chance(grown, folder):
    return sample_mutated._is_one_sided(grown, 0)


@sides("FEWEST_EVEN", 3, 2)
def even_growth_is_found(growing, folder):
    def prepare(record):
        number, ids = record
        if number < growing:
            ids.insert(1, 20)
        return b.whole(ids)

    data = b.Samples([(i, b.document(i)) for i in b.ALL], prepare)
    return "sample-mutated" in faults(record(folder, lambda: b.fit(b.llama(), b.loader(data, b.pad), epochs=2)))


def fit_unmasked(rows):
    data = [{name: torch.tensor(values) for name, values in row.items()} for row in rows]
    return lambda: b.fit(b.llama(pad_token_id=None), b.loader(data))


@sides("SHORTEST_PADDING", 4, 3)
def trained_stops_are_padding(stops, folder):
    rows = [b.whole(b.document(i, 17 - stops) + [b.EOS] * (stops - 1)) for i in b.ALL]
    return "padding-trained" in faults(record(folder, fit_unmasked(rows)))


@sides("LONG_TAIL", 8, 7)
def an_untrained_tail_is_padding(repeats, folder):
    ids = [b.document(i, 12) for i in b.ALL]
    rows = [{"input_ids": own + [77] * repeats, "labels": own + [b.IGNORE] * repeats} for own in ids]
    return scans(record(folder, fit_unmasked(rows)).run)[0].counts.tokens == 12 * b.N


@sides("OPENED_ROWS", 18, 17)
def a_models_bos_is_believed(opened, folder):
    rows = [b.whole(b.document(i)[i >= opened :]) for i in range(20)]
    trace = record(folder, lambda: b.fit(b.llama(), b.loader(rows, b.pad)))
    return reason(trace, "doubled-special-token").startswith("passed")


@sides("MANY_CUT", 3, 2)
def cut_replies_are_a_warning(cut, folder):
    def job():
        chats = [
            [b.say("user", b.question(i)), b.say("assistant", b.answer(i) * (9 if i < cut else 1))] for i in range(20)
        ]
        b.fit_chat("mistral", [b.cut(b.sft("mistral", chat), end=40) for chat in chats])

    return "answer-truncated" in faults(record(folder, job))


@sides("PROMPTS_AMONG_DOCUMENTS", 24, 25)
def documents_without_targets_are_faults(bare, folder):
    signs = Counter({masked_labels.DOCUMENT: 100, masked_labels.NO_TARGET_IN_DOCUMENT: bare})
    showing = mock.Mock(return_value=pieces(pl.DataFrame(schema={"side": pl.Int8})))
    masked_labels._without_target(Stub(chunked=True, counts=Counts(signs=signs), showing=showing))
    return masked_labels.NO_TARGET_IN_DOCUMENT in showing.call_args_list[0].args


@sides("LAG", 3, 4)
def a_bad_id_ended_the_run(batches_later, folder):
    passes = {(0, 0): Stub(called=5 + batches_later)}
    with mock.patch.multiple(token_out_of_range, has_failed=lambda run: True, passes=lambda run: passes):
        return token_out_of_range._ended_run(None, pieces(pl.DataFrame({"rank": [0], "pass_id": [0], "batch": [5]})))


def convention(classes=0, **counts):
    consumer = Stub(models=[], losses=[Stub(classes=classes)], embeddings=400, causal=False)
    return convention_of(LabelCounts(labelled=1, **counts), consumer, trains=True)


@sides("FITTING_LABELS", 95, 94)
def labels_are_aligned(same, folder):
    return convention(length=100, labels=100, fresh_labels=100, fresh_same=same) == "aligned"


@sides("TOKENS_A_CLASS", 99, 100)
def a_head_classifies(classes, folder):
    return convention(classes, length=100, labels=100, fresh_labels=100) == "classification"


@sides("MOST_MASKED", 49, 50)
def labels_are_masked_lm(labels, folder):
    return convention(length=100, labels=labels, fresh_labels=labels, same=5, fresh_same=5) == "masked LM"


@sides("SIZE_SLACK", 9000, 8999)
@sides("MOST_SPARE_ROWS", 12_024, 12_025)
def a_tokenizer_fits_an_embedding(rows, folder):
    return Vocabulary.fits(Stub(size=10_000), rows)


def chunked(full, inside_turn):
    counts = Counts(rows=100, turns=1, signs=Counter({shapes.STARTS_INSIDE_TURN: inside_turn}))
    scan = Stub(
        sliced=False,
        labelling=Stub(convention="aligned"),
        longest_rows=full,
        _lengths=Counter(range(100)),
        counts=counts,
    )
    return Scan.chunked.func(scan)


@sides("FULL_CHUNKS", 60, 59)
def full_rows_are_chunks(full, folder):
    return chunked(full, 100)


@sides("CUT_STARTS", 26, 25)
def rows_that_start_in_a_turn_are_chunks(inside_turn, folder):
    return chunked(100, inside_turn)


@sides("WHOLLY_TRAINED_PADDING", 89, 90)
def labels_slip_into_padding(labels, folder):
    return Scan.slips_into_padding.fget(Stub(counts=Counts(padding=100, padding_labels=labels, most_padding_labels=5)))


# Samples


@sides("NOTABLE_SHARE", 10, 9)
def a_leak_is_notable(leaked, folder):
    return train_eval_leak._is_notable(leaked, 1000, by_chance=0)


@sides("TIMES_CHANCE", 33, 32)
def a_leak_is_beyond_chance(leaked, folder):
    return train_eval_leak._is_notable(leaked, 1000, by_chance=10)


def fit_points(numbers):
    model = torch.nn.Linear(2, 1)
    b.fit(model, b.loader(torch.tensor([[number, 1.0] for number in numbers])), lambda model, x: model(x).mean() / 1e6)
    return model


@sides("NEARLY_ALL", 94, 95)
def evaluating_much_of_the_training_set_is_a_leak(shared, folder):
    def job():
        model = fit_points(range(100)).eval()
        with torch.no_grad():
            for x in b.loader(torch.tensor([[number, 1.0] for number in range(shared)]), shuffle=False):
                model(x)

    return "train-eval-leak" in faults(record(folder, job))


@sides("FEWEST_ALIKE", (8, 8), (7, 7))
@sides("NEARLY_ALL", (90, 100), (89, 100))
def copies_of_one_sample_are_found(counts, folder):
    copies, size = counts
    return "duplicate-samples" in faults(
        record(folder, lambda: fit_points([0] * copies + [*range(1, size - copies + 1)]))
    )


@sides("MOST_STEPS_A_BATCH", 8, 9)
def steps_on_one_batch_were_seen(steps, folder):
    def job():
        copies = (x * 2 for x in b.loader(torch.rand(16, 2)) for _ in range(steps))
        b.fit(torch.nn.Linear(2, 1), copies, lambda model, x: model(x).mean())

    return not record(folder, job).check().doubts


@sides("MOST_WARM_UP_STEPS", 8, 9)
def steps_before_the_first_batch_are_a_warm_up(steps, folder):
    def job():
        loader = b.loader(torch.rand(16, 2))
        model = torch.nn.Linear(2, 1)
        for batches in (torch.rand(steps, 4, 2), loader):
            b.fit(model, batches, lambda model, x: model(x).mean())

    return not record(folder, job).check().doubts


def revisits(home, away, disagreeing):
    """Each index is visited twice: by one rank, or by two."""
    position = np.arange(home + away)
    second = {"rank": position >= home, "content": 1 + ((position >= home) & (position < home + disagreeing))}
    frames = [
        pl.DataFrame({"position": position, "rank": np.zeros_like(position), "content": np.ones_like(position)}),
        pl.DataFrame({"position": position} | {name: own.astype(int) for name, own in second.items()}),
    ]
    with mock.patch.object(agreement, "delivered", lambda run, frame: pieces(frame)):
        return agreement._revisits(None, frames, "content")[0] > 0


@sides("FEWEST_REVISITS", (4, 4, 4), (3, 4, 4))
@sides("FEWEST_REVISITS", (9, 4, 4), (9, 3, 3))
@sides("DISAGREEING_SHARE", (9, 100, 40), (9, 100, 39))
def ranks_disagree(counts, folder):
    return revisits(*counts)


@sides("AGREEING_TAGS", 95, 94)
def labels_show_shared_samples(agreeing, folder):
    shared = pl.DataFrame({"has_content": False, "tag": range(1, 101), "one_tag": np.arange(100) < agreeing})
    return tally._relation(None, None, shared) == "shared"


@sides("MOST_PADDING", 24, 25)
def repeats_are_padding_whatever_they_hold(repeats, folder):
    index = np.tile(np.arange(repeats), 2)
    frame = pl.DataFrame({"rank": np.repeat([0, 1], repeats), "sample": index, "tag": 0, "content": 1})
    frame = frame.with_columns(position="sample", part=0)
    counted, sampling = Stub(delivered=100, relation=None), Stub(padding_budget=100, splits=False)
    with mock.patch.object(tally, "sampling_of", lambda *_: sampling):
        tally._count_repeats(None, None, counted, pieces(frame), pl.col("sample"), np.arange(repeats))
    return counted.relation is None


def two_readers(shared, each, clashes=0):
    """So many contents go to both readers, at opposite ends of their shares. Others go twice to the first."""
    common = np.arange(1, shared + 1)
    first = [*common, *np.repeat(np.arange(clashes) + 5000, 2), *range(10_000, 10_000 + each)][:each]
    second = [*range(20_000, 20_000 + each - shared), *common[::-1]]
    return pl.DataFrame({"reader": np.repeat([0, 1], each), "content": np.array(first + second, np.uint64)})


@sides("FEWEST_CONTENTS", (4, 10), (3, 10))
@sides("SUSPICIOUS_SHARE", (6, 20), (5, 20))
@sides("NOT_CHANCE", (14, 1000), (13, 1000))
@sides("DEVIATIONS", (22, 1000, 1), (21, 1000, 1))
def shared_contents_are_no_chance(counts, folder):
    return spread._find_spread(two_readers(*counts), "content", 2) is not None


@sides("PLAIN_SHARE", 40, 39)
def neighbouring_repeats_are_too_many(shared, folder):
    contents = np.arange(1, 201, dtype=np.uint64).reshape(2, 100)
    places = np.linspace(1, 99, shared).astype(int)
    contents[1, places] = contents[0, places]
    frame = pl.DataFrame({"reader": np.repeat([0, 1], 100), "content": contents.ravel()})
    return spread.find_spread(frame, "content", 2) is not None


@sides("EARLY_REPEATS", (10, 0), (11, 0))
@sides("FIRST_ROUND", (11, 90), (11, 89))
def a_stream_starts_over(repeats, folder):
    count, at = repeats
    frame = pl.DataFrame(
        {"content": [*range(100), *[0] * 200], "at": [*range(100), *[at] * count, *[500] * (200 - count)]}
    )
    return spread._starts_over(frame, "content")


# Losses


FLAT = [1.0] * 20


def noted(folder, levels):
    """Of a regression in which each batch has exactly these losses: one for all its samples, or one for each."""
    targets = torch.tensor([level if type(level) is list else [level] * 4 for level in levels]).sqrt().view(-1, 1)
    model = torch.nn.Linear(1, 1, bias=False)
    job = partial(b.fit, model, b.loader(targets, shuffle=False), lambda own, y: F.mse_loss(own(y) * 0, y))
    return next(iter(record(folder, job).check(select="loss-spike").findings), None)


@sides("NEAREST", [*FLAT[:8], 9.0], [*FLAT[:7], 9.0])
@sides("LEAST_RATIO", [*FLAT, 1.26], [*FLAT, 1.24])
@sides("TIMES_NOISE", [*[0.9, 1.1] * 10, 1.85], [*[0.9, 1.1] * 10, 1.75])
@sides("LEAST_SHARE", [*FLAT[:8], *[0.001] * 40, 0.06], [*FLAT[:8], *[0.001] * 40, 0.04])
@sides("NOISE_QUANTILE", [*FLAT, *[1.2, 1.0] * 3, *FLAT, 1.5], [*FLAT, *[1.2, 1.0] * 4, *FLAT, 1.5])
@sides("NEIGHBOURS", [*[1.2, 1.0] * 10, *[1.0] * 26, 1.5], [*[1.2, 1.0] * 10, *[1.0] * 25, 1.5])
def is_a_spike(levels, folder):
    return noted(folder, levels)


@sides("MOST_OF_A_JUMP", [9.0, 1.8, 1.8, 1.8], [9.0, 1.9, 1.9, 1.9])
@sides("TIMES_HIGH", [21.0, 1.9, 1.9, 1.9], [21.0, 2.1, 2.1, 2.1])
@sides("NEARLY_THE_JUMP", [121.0, 3.0, 3.0, 3.0], [101.0, 3.0, 3.0, 3.0])
def one_sample_made_a_spike(losses, folder):
    return noted(folder, [*FLAT, losses]).samples == [80]


@sides("UPSET_STEPS", (10, 44.0), (11, 44.0))
@sides("FAR_LARGER", (5, 44.0), (5, 40.0))
def a_spike_follows_from_an_earlier_one(earlier, folder):
    distance, level = earlier
    return "upset" in noted(folder, [*FLAT, level, *FLAT[: distance - 1], 5.0]).notes[0]


@sides("ROUNDING", 4.07, 4.1)
def a_weight_is_the_accumulation_count(factor, folder):
    def loss_of(model, batch):
        return factor * counting.next_token_loss(model, batch)

    job = partial(counting.fit, counting.Counter(), b.loader(counting.counting(32)), loss_of, accumulate=4)
    return "loss-scale" in faults(record(folder, job))


@sides("UNEQUAL", 5, 6)
def tokens_of_short_micro_batches_weigh_notably_more(targets, folder):
    rows = counting.counting(32)
    for row in (row for number, row in enumerate(rows) if number % 8 < 4):
        row["labels"][:-targets] = b.IGNORE
    loader = b.loader(rows, shuffle=False)
    job = partial(counting.fit, counting.Counter(), loader, counting.next_token_loss, accumulate=2)
    return record(folder, job).check(select="loss-scale").findings


@sides("MOST_TAIL", 24, 25)
def a_shuffled_tail_is_a_note(size, folder):
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0)).tolist()
    sampler = type("Dealer", (), {"__iter__": lambda _: iter([order[:10], order[10:20]])})()
    loader = torch.utils.data.DataLoader(torch.rand(size, 2), batch_sampler=sampler)
    job = partial(b.fit, torch.nn.Linear(2, 1), loader, lambda model, x: model(x).mean())
    return [each.severity for each in record(folder, job).check(select="dropped-samples").findings] == ["note"]


@sides("CLOSING_TOKENS", 4, 3)
def placeholders_that_text_follows_are_inputs(after, folder):
    rows = [b.whole([*b.document(i), 200, 200, *b.document(i)[-after:]]) for i in b.ALL]
    return "media-placeholders" in faults(
        record(folder, lambda: b.fit(b.llama(image_token_id=200), b.loader(rows, b.pad)))
    )


@sides("FILLED_IN", 89, 90)
def a_loss_scores_only_some_of_its_targets(scored, folder):
    scorings = [Stub(rank=0, pass_id=0, batch=0, scored=scored)]
    consumer = Stub(changes_tokens=True, causal=False, losses=[], predicts_tokens=True, scorings=scorings)
    rows = pl.DataFrame({"rank": 0, "pass_id": 0, "batch": 0, "targets": 100}).cast(pl.Int32)
    return mask_misaligned._fills_in(Stub(consumer=consumer, kept=pieces(rows)))


# Origins


def rows_found(records, texts, folder):
    """The lines that samples with these texts are traced to."""
    folder.mkdir()
    (file := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))

    def job():
        file.read_text()
        b.fit_gpt2([b.whole(b.gpt2_ids(text)) for text in texts])

    run = record(folder, job).run
    return origins_of(run, loaders(run)[0], list(range(len(texts))))


@sides("SHORTEST_TEXT", "a b c d 1", "a b c  1")
def a_short_text_names_its_row(text, folder):
    records = [{"text": f"{text}{i}"} for i in b.ALL]
    return rows_found(records, [row["text"] for row in records], folder)


@sides("TELLING_TEXT", "abcdefghijk", "abcdefghij")
def one_text_names_a_row_that_was_cut(text, folder):
    records = [{"ask": f"{text}{i}", "reply": b.answer(i)} for i in b.ALL]
    return 0 in rows_found(records, [records[0]["ask"], *(" ".join(row.values()) for row in records[1:])], folder)


@sides("USED_FIELD", 1, 2)
def a_field_that_few_samples_show_is_not_missed(showing, folder):
    records = [{"ask": f"item no {i}", "note": b.answer(i)} for i in b.ALL]
    texts = [" ".join(row.values()) if i < showing else row["ask"] for i, row in enumerate(records)]
    return len(rows_found(records, texts, folder)) == b.N


# Ranks and results


@sides("LONG_STALL_SECONDS", 30, 29)
def a_rank_is_stuck(seconds, folder):
    job = written.Job(folder, 1)
    job.event(0, "stall", seconds=seconds, frames=[{"file": "job.py", "line": 9, "function": "main", "library": False}])
    with mock.patch.object(endings, "failures_of", lambda *_: []):
        stall = job.trace().run.processes[0].all(endings.Stall)
        process = Stub(cut=False, ended=False, last_time=0, all=lambda kind: stall)
        return endings.doing_instead(Stub(processes={0: process}), 0, None, 0, gave_up=False) is not None


@sides("BITS_FOR_RIGHT_ORDER", ("dataset", 7), ("dataset", 6))  # 7! is 12.3 bits, and 6! is 9.5
@sides("BITS_FOR_WRONG_ORDER", ("share", 9), ("share", 8))  # 18.5 and 15.3
def classes_decide_an_order(case, folder):
    pattern, rows = case
    return matching._is_decisive(None, np.arange(rows), Stub(kind="top"), pattern, given_ids=False)


@sides("DISTINCT_SHARE", 90, 89)
def values_tell_samples_apart(distinct, folder):
    return matching.tells_apart(Stub(original=np.arange(100), distinct=100), Stub(at=lambda rows: rows % distinct))


@sides("FEWEST_ALIKE_ROWS", 8, 7)
def equal_rows_show_where_a_result_came_from(size, folder):
    digests = np.zeros(size, np.uint64)
    channel = Stub(kind="top", at=digests.__getitem__, digests=digests)
    stand_ins = {"_pairs": lambda *_: [("result", digests, channel)], "arrangements": lambda *_: [("share", digests)]}
    with mock.patch.multiple(matching, **stand_ins):
        return bool(list(matching._arranged(None, range(size), None, 0, given_ids=False)))


@sides("MOST_CLASSES", 64, 65)
def few_texts_may_name_classes(names, folder):
    digests = (np.arange(1000) % names).astype(np.uint64)
    return "result-classes" in columns._column("", {"result": [digests], "result-text": [digests[:1]]}).views


EPOCH = Stub(ranks=[0, 1], loader=Stub(name=""), label="", where="", first=Stub(setting=lambda name: None))


@sides("ROUNDING", 1.0019, 1.0021)
def a_number_is_a_ranks_mean_loss(factor, folder):
    sizes, sums = np.array([[4.0], [3.0]]), np.array([[4.51], [3.77]])
    stand_ins = {"_rows_by_batch": lambda *_: sizes, "_losses_by_batch": lambda *_: (sums, sizes)}
    reduction = reductions.Reduction("", False, factor * (sums / sizes)[None], np.zeros((1, 2), int))
    with mock.patch.multiple(reductions, _reduces_its_count=lambda *_: False, **stand_ins):
        return reductions.readings_of(None, None, reduction)[0].kind == "mean"


@sides("VISIBLE", 1.0041, 1.0039)
def a_mean_of_means_is_visibly_off(second, folder):
    reading = reductions.Reading("mean", np.array([[30, 10]]), "sample")
    return metric_reduction._mean_of_means(EPOCH, Stub(site=""), np.array([[1, second]]), reading).severity == "warning"


@sides("NOTICEABLE", 55_100, 54_900)
def a_source_is_off_its_weight(drawn, folder):
    sources = Stub(names=["one", "other"], stated=np.array([0.5, 0.5]))
    return mixture_shares._off_its_weight(EPOCH, sources, sources.stated, np.array([drawn, 100_000 - drawn]))


@sides("FEWEST_SECONDS", (2.1, 0, 5), (1.9, 0, 5))
@sides("TIMES_THE_OTHERS", (9.1, 3, 20), (8.9, 3, 20))
@sides("SHARE_OF_THE_RUN", (10.1, 0, 100), (9.9, 0, 100))
def a_rank_waits_long(seconds, folder):
    waits = pl.DataFrame({"rank": [1, 0], "waited": map(float, seconds[:2]), "span": seconds[2], "batches": 9})
    loader = Stub(name="", site="", epochs=[EPOCH], first=Stub(info=Stub(source="loader")))
    with mock.patch.object(slow_loader, "waits_of", lambda *_: waits):
        return hasattr(slow_loader._judge(None, loader), "severity")


@sides("OWN_DUPLICATES", 25, 15)
def a_first_round_may_hold_a_datasets_own_duplicates(apart, folder):
    """Two readers each go three times through 300 rows, in which every so many repeats the one before."""
    rounds = [np.random.default_rng(seed).permutation(300) for seed in range(6)]
    read = np.concatenate([own[np.arange(300) - (np.arange(300) % apart == apart - 1)] for own in rounds])
    frame = pl.DataFrame({"reader": np.repeat([0, 1], 900), "content": read + 1})
    return spread.find_in_first_round(frame, "content", 2)


@sides("FEWEST_STARTS", 4, 3)
def a_loader_is_stuck_on_its_first_batch(starts, folder):
    loader = b.loader(torch.rand(40, 2), shuffle=False)
    batches = (next(iter(loader)) for _ in range(starts))
    job = partial(b.fit, torch.nn.Linear(2, 1), batches, lambda model, x: model(x).mean())
    return "dropped-samples" in faults(record(folder, job))


@sides("FEWEST_STEPS", (3, 0.0), (2, 0.0))
@sides("NO_GRADIENT", (3, 0.9e-5), (3, 1.1e-5))
def pairs_score_alike(case, folder):
    steps, norm = case
    model = torch.nn.Embedding(b.VOCAB, 1)

    def job():
        for ids in b.loader([torch.tensor(b.document(i, 6)) for i in range(4 * steps)]):
            scores = model(ids).sum()
            (-F.logsigmoid(scores - scores.detach())).backward()
            model.weight.grad.zero_()[0] = norm
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            torch.optim.SGD(model.parameters(), 0.01).step()

    return "identical-pair" in faults(record(folder, job))


@sides("MANY_UNALIGNED", 3, 2)
def rows_that_ctc_leaves_out_are_many(short, folder):
    return "non-finite" in faults(record(folder, partial(speech.transcribe, range(short), zero_infinity=True)))


@pytest.mark.parametrize("name", SIDES)
def test_either_side(name, tmp_path):
    judge, holds, fails = SIDES[name]
    assert (bool(judge(holds, tmp_path / "holds")), bool(judge(fails, tmp_path / "fails"))) == (True, False)


def test_every_threshold_is_tried():
    package = Path(ranktrace_analyzer.__file__).parent
    text = "".join(path.read_text("utf-8") for own in ("rules", "derived") for path in (package / own).rglob("*.py"))
    named = {name for names in re.findall(r"^([A-Z][A-Z_, ]+) = \d", text, re.MULTILINE) for name in names.split(", ")}
    assert named - SIZES == {name.partition("-")[0] for name in SIDES}

"""Two steps beside the real TRL trainers, with one micro-batch a step."""

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import looptrain
from looptrain.batching.plan import by_rows
from tests.methods.cases import EPSILON, RATE, rows_for, sampled
from tests.reference import mean_loss
from tests.runs import ROOT, curve, planned

ROWS = 6
# Without a chat template, since TRL would also train the newline after an answer's end.
ONE_STEP_AN_EPOCH = {
    "model.chat_template": "none",
    "data.separator": "",
    "data.eval_size": 0,
    "data.limit": ROWS,
}


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def trl_log(config, trainer, arguments, rows, own=None, **settings):
    tokenizer = AutoTokenizer.from_pretrained(config.model.name, bos_token=None, pad_token="<|im_start|>")
    common = {
        "output_dir": f"{config.train.output_dir}-trl",
        "per_device_train_batch_size": len(rows),
        "max_steps": 2,
        "learning_rate": RATE,
        "adam_epsilon": EPSILON,
        "max_grad_norm": 1e9,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    trained = trainer(
        model=AutoModelForCausalLM.from_pretrained(config.model.name),
        args=arguments(**common | settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **own or {},
    )
    trained.train()
    return lambda key: [float(line[key]) for line in trained.state.log_history if key in line]


def assert_same(config, log, *keys):
    for key in "loss", "grad_norm", *keys:
        assert curve(config.train.output_dir, f"train/{key}") == pytest.approx(
            log(key), rel=2e-4, abs=2e-6
        ), key


@pytest.mark.parametrize("method", ["dpo", "ipo", "simpo", "orpo"])
def test_pairs(method_run, tmp_path, method):
    from trl import DPOConfig, DPOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    config, rows = method_run(method, tmp_path / "run", ONE_STEP_AN_EPOCH), rows_for(method)[:ROWS]
    looptrain.train(config)
    trainer, arguments, settings = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "ipo": (DPOTrainer, DPOConfig, {"loss_type": ["ipo"]}),
        "simpo": (
            CPOTrainer,
            CPOConfig,
            {
                "loss_type": "simpo",
                "cpo_alpha": 0,
                "beta": 2.0,
                "simpo_gamma": 1.0,
                "remove_unused_columns": False,
            },
        ),
        "orpo": (ORPOTrainer, ORPOConfig, {"remove_unused_columns": False}),
    }[method]
    log = trl_log(config, trainer, arguments, rows, **settings)
    if method != "orpo":
        assert_same(
            config, log, "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"
        )
        return
    # TRL's supervised term also trains the prompt, so only the penalty is the same.
    chosen = [pair[0] for pair in by_rows(planned(config)[0][0])]
    supervised = mean_loss(AutoModelForCausalLM.from_pretrained(config.model.name), chosen)
    assert curve(tmp_path / "run")[0] - supervised == pytest.approx(-0.1 * log("log_odds_ratio")[0], rel=1e-4)


def test_kto(method_run, tmp_path):
    from trl import KTOConfig, KTOTrainer

    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.5}
    changes = {f"method.{key}": value for key, value in weights.items()} | {"train.learning_rate": 1e-3}
    config = method_run("kto", tmp_path / "run", ONE_STEP_AN_EPOCH, changes)
    looptrain.train(config)
    # TRL pairs each prompt with the answer before it, after a shuffle that is undone here.
    order = Dataset.from_dict({"at": range(ROWS)}).shuffle(seed=42)["at"]
    placed = dict(zip(order, (rows_for("kto")[each.row - 1] for each in planned(config)[0][0]), strict=True))
    log = trl_log(
        config, KTOTrainer, KTOConfig, [placed[at] for at in range(ROWS)], learning_rate=1e-3, **weights
    )
    assert_same(config, log, "kl", "rewards/chosen", "rewards/rejected")
    assert log("kl")[1] > 0


@pytest.mark.parametrize(
    ("divergence", "beta"), [("forward_kl", 0.0), ("reverse_kl", 1.0), ("jensen_shannon", 0.5)]
)
def test_distillation(method_run, tiny_model, tmp_path, divergence, beta):
    from transformers import DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    teacher = str(tiny_model("qwen3"))
    changes = {"method.divergence": divergence, "method.teacher": teacher}
    config = method_run("distill", tmp_path / "run", ONE_STEP_AN_EPOCH, changes)
    looptrain.train(config)
    examples = planned(config)[0][0]
    rows = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in examples]
    padded = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(teacher, pad_token="<|im_start|>"))

    def collate(rows):
        batch = padded(rows)
        return {**batch, "prompts": batch["input_ids"][:, :1]}

    own = {"teacher_model": AutoModelForCausalLM.from_pretrained(teacher), "data_collator": collate}
    assert_same(
        config, trl_log(config, GKDTrainer, GKDConfig, rows, own, beta=beta, lmbda=0.0, temperature=1.0)
    )


@pytest.mark.parametrize(
    ("case", "reward"), [("grpo", "low_ids"), ("grpo with kl", "low_ids"), ("grpo", "abstains")]
)
def test_grpo_on_the_same_samples(method_run, tmp_path, case, reward):
    from trl import GRPOConfig, GRPOTrainer

    rewards = {"method.rewards": [f"{ROOT}/tests/methods/rewards.py:{reward}"]}
    config = method_run(case, tmp_path / "run", ONE_STEP_AN_EPOCH, rewards)
    looptrain.train(config)
    steps, method = list(sampled(config)), config.method

    def rollout(_, trainer):
        samples = steps[trainer.state.global_step][0]
        parts = [
            [each.input_ids[each.is_target == wanted].tolist() for each in samples]
            for wanted in (False, True)
        ]
        return {"prompt_ids": parts[0], "completion_ids": parts[1], "logprobs": None}

    own = {
        "rollout_func": rollout,
        "reward_funcs": lambda trainer_state, **_: steps[trainer_state.global_step][1],
    }
    settings = {"beta": method.beta, "temperature": method.temperature, "num_generations": method.group_size}
    settings["per_device_train_batch_size"] = ROWS * method.group_size
    log = trl_log(config, GRPOTrainer, GRPOConfig, [{"prompt": "?"}] * ROWS, own, **settings)
    assert_same(config, log, "reward", "reward_std")
    assert max(curve(tmp_path / "run", "train/sampler_gap")) < 1e-4

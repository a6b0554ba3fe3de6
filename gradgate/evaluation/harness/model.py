"""The model that the harness drives. Importing this registers it there as `gradgate`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_MAX_LENGTH, DEFAULT_OTHER_SEED
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

from gradgate.evaluation.harness.prompts import Prompts
from gradgate.evaluation.harness.sampling import sampling_options
from gradgate.evaluation.likelihood import Scorer
from gradgate.generation import Completion, Generator
from gradgate.generation.prompts import Prompt
from gradgate.inference import LazyModel, stated_context
from gradgate.options.inference import EvalOptions, GenerateOptions, LoadOptions
from gradgate.oracle.spec.errors import GradgateError
from gradgate.progress import bar

Request = Any  # the harness's Instance, whose `args` hold its texts


@register_model("gradgate")
class GradgateLM(TemplateLM):  # type: ignore[misc]
    """Tokenises, truncates and stops as the harness's `hf` model does."""

    def __init__(self, model: LazyModel, options: EvalOptions) -> None:
        super().__init__()
        self._model, self._options, self._prompts = model, options, Prompts(model, options)
        self.max_length = options.seq_len or stated_context(model.source) or DEFAULT_MAX_LENGTH
        self._scorer = Scorer(model, self.max_length, options.batch_size)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> "GradgateLM":
        """Take `eval`'s options, or `pretrained` and `max_length` for `model` and `seq_len`."""
        names, general = {"pretrained": "model", "max_length": "seq_len"}, additional_config or {}
        given = {names.get(name, name): value for name, value in arg_dict.items()}
        if general.get("device") == "cpu":
            given.setdefault("backend", "cpu")
        if (rows := str(general.get("batch_size"))).isdigit():  # and not "auto"
            given.setdefault("batch_size", int(rows))
        loading = {x.name: given.pop(x.name, None) for x in fields(LoadOptions)}
        return cls(LazyModel.of(LoadOptions(**loading)), EvalOptions(**given))

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> "GradgateLM":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int | None:
        return self._prompts.tokenizer.end_of_text

    @property
    def prefix_token_id(self) -> int:
        return self._prompts.prefix

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches chats."""
        return f"{self._prompts.chat.fingerprint}-{self._options.thinking}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._prompts.encode(string, add_special_tokens)

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._prompts.write(chat_history, add_generation_prompt)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], ids) for _, context, ids in requests]
        return [(logprob, is_greedy) for logprob, is_greedy in self._scorer.likelihoods(pairs)]

    def loglikelihood_rolling(self, requests: Sequence[Request]) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        logprobs = iter(self._scorer.logprobs([pair for pairs in texts for pair in pairs]))
        return [sum(islice(logprobs, len(pairs)), 0.0) for pairs in texts]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        ids, prefix = self.tok_encode(text), self.prefix_token_id
        windows = get_rolling_token_windows(ids, prefix, self.max_length, context_len=1)
        return list(map(make_disjoint_window, windows))

    def generate_until(self, requests: Sequence[Request]) -> list[str]:
        alike = defaultdict(list)
        texts: dict[int, str] = {}
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        for numbers in alike.values():
            texts |= zip(numbers, self._generate([requests[n] for n in numbers]), strict=True)
        return [texts[number] for number in range(len(requests))]

    def _generate(self, requests: Sequence[Request]) -> list[str]:
        """Answer requests that have the same settings."""
        settings = normalize_gen_kwargs(requests[0].args[1], DEFAULT_MAX_GEN_TOKS)
        if (room := self.max_length - settings["max_gen_toks"]) < 1:
            raise GradgateError(
                f"A task generates up to {settings['max_gen_toks']} tokens, which leaves no room "
                f"for its prompt in --seq-len {self.max_length}."
            )
        tokenizer, until = self._prompts.tokenizer, list(filter(None, settings["until"]))
        options = GenerateOptions(
            **sampling_options(settings, self._model.source.model_files),
            stop=until,
            stop_ids=[tokenizer.special[x] for x in until if x in tokenizer.special] or None,
            seed=DEFAULT_OTHER_SEED,
            window=self.max_length,
            batch_size=self._options.batch_size,
            tokenizer=self._options.tokenizer,
        )
        contexts = (self.tok_encode(x.args[0]) or [self.prefix_token_id] for x in requests)
        prompts, texts = [Prompt(ids[-room:], is_chat=False) for ids in contexts], {}
        with bar(len(prompts), transient=True) as update:

            def take(number: int, completion: Completion) -> None:
                text = "".join(tokenizer.decode(completion.ids))
                texts[number] = postprocess_generated_text(text, until, None)
                self.cache_hook.add_partial("generate_until", requests[number].args, texts[number])
                update(len(texts), "prompts")

            Generator(self._model, options).complete_each(prompts, take)
        return [texts[number] for number in range(len(prompts))]

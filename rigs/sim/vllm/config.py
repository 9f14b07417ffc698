"""vLLM's defaults, which depend on the release and the GPU, and the floors between its flags."""

from .world import GIB


class Config:
    def __init__(self, args, world):
        self.args, self.world, self.model = args, world, world["model"]
        release = world.release
        world.level = args.log_level or world.level
        self.v0 = release < (0, 8) or (release < (0, 11) and world["falls_back_to_v0"])
        self.length = (
            args.max_model_len if (args.max_model_len or -1) > 0 else self.model["context"]
        )
        self._large = (
            not self.v0 and world["memory"][0][0] >= 70 * GIB and not world["small_defaults"]
        )
        self.chunked = self._is_chunked(self.length, args.enable_chunked_prefill)
        self.seqs = args.max_num_seqs or (1024 if self._large else 256)
        self.tokens = args.max_num_batched_tokens or self._default_tokens(self.length, self.chunked)
        # The model's figure for activations is for a start with no flags.
        context = self.model["context"]
        self.plain_tokens = self._default_tokens(context, self._is_chunked(context, None))
        self._check()
        if self.chunked:
            world.log(f"Chunked prefill is enabled with max_num_batched_tokens={self.tokens}.")

    def _is_chunked(self, length, chosen):
        if chosen is not None:
            return chosen
        return not self.v0 or (self.world.release >= (0, 5, 5) and length > 32768)

    def _default_tokens(self, length, chunked):
        if not chunked:
            return max(length, 2048)
        return 512 if self.world.release < (0, 6, 5) else 8192 if self._large else 2048

    def _check(self):
        args, model, ranks = self.args, self.model, self.args.tensor_parallel_size
        gpus = len(self.world["memory"])
        tokens = f"max_num_batched_tokens ({self.tokens})"
        refusals = {
            f"User-specified max_model_len ({self.length}) is greater than the derived "
            f"max_model_len (max_position_embeddings={model['context']}.0 or "
            "model_max_length=None in model's config.json).": self.length > model["context"],
            f"Total number of attention heads ({model['heads']}) must be divisible by tensor "
            f"parallel size ({ranks}).": model["heads"] % ranks,
            f"World size ({ranks}) is larger than the number of available GPUs ({gpus}) in this "
            "node.": ranks > gpus,
            f"{tokens} must be greater than or equal to max_num_seqs ({self.seqs}).": self.tokens
            < self.seqs,
            f"{tokens} is smaller than max_model_len ({self.length}).": not self.chunked
            and self.tokens < self.length,
            f"Chunked MM input disabled but max_tokens_per_mm_item ({model['media_tokens']}) is "
            f"larger than {tokens}.": model["media_tokens"] > self.tokens,
            f"long_prefill_token_threshold ({args.long_prefill_token_threshold}) cannot be greater "
            f"than the max_model_len ({self.length}).": args.long_prefill_token_threshold
            > self.length,
            f"max_num_active_seqs ({args.max_num_active_seqs}) cannot be greater than max_num_seqs "
            f"({self.seqs}).": args.max_num_active_seqs > self.seqs,
            f"Too large swap space. {args.swap_space * ranks} GiB out of the total CPU memory.": (
                self.world.release < (0, 18)
                and args.swap_space * ranks * GIB > 0.7 * self.world["ram"]
            ),
        }
        for message, applies in refusals.items():
            if applies:
                raise ValueError(message)

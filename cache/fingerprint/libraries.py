"""How to hash the objects of libraries other than Python's own. None is imported for that."""

import sys
from typing import Any

from oncemap.cache.digest import digest_bytes
from oncemap.cache.fingerprint.rules import Essence, IfMentioned, Named, global_generator, rule

DISTRIBUTIONS = ("scipy.stats._distn_infrastructure.rv_generic", "scipy.stats._multivariate.multi_rv_generic")
JITTED = ("numba.core.dispatcher.Dispatcher", "numba.np.ufunc.ufuncbuilder.UFuncDispatcher")


def _all_but(unwanted: str, state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != unwanted}


@rule("pydantic._internal._decorators.Decorator")
def _pydantic_decorator(decorator: Any) -> Essence:
    # Its `cls_ref` holds an address.
    return (decorator.cls_var_name, decorator.func, decorator.info)


@rule("pydantic._internal._validate_call.ValidateCallWrapper")
def _pydantic_call(wrapper: Any) -> Essence:
    return (wrapper.function, wrapper.config_wrapper.config_dict, wrapper.validate_return)


@rule("sklearn.base.BaseEstimator")
def _estimator(estimator: Any) -> Essence:
    # A text vectorizer remembers the address of its stop words.
    return (type(estimator), _all_but("_stop_words_id", estimator.__getstate__()))


@rule(*DISTRIBUTIONS)
def _distribution(distribution: Any) -> Essence | None:
    if not global_generator(distribution.random_state):
        return None
    state = _all_but("_random_state", distribution.__getstate__())
    return (type(distribution), state, IfMentioned(("rvs",), lambda: Named("numpy.random", "random")))


@rule(*JITTED)
def _numba_function(function: Any) -> Essence:
    state = _all_but("uuid", function._reduce_states())
    # Its types pickle with numbers that follow the order in which they were made.
    return (type(function), state | {name: str(state.get(name)) for name in ("locals", "sigs")})


@rule("spacy.vocab.Vocab")
def _spacy_vocabulary(vocab: Any) -> Essence:
    # Its strings grow with use, and its own pickle holds sets in their order of the moment.
    tables = (vocab.vectors.to_bytes(exclude=["strings"]), vocab.lookups.to_bytes())
    strings = IfMentioned(("strings",), lambda: sorted(vocab.strings))
    return (type(vocab), tables, vocab.lex_attr_getters, vocab.get_noun_chunks, changed_stop_words(vocab), strings)


def changed_stop_words(vocab: Any) -> list[tuple[str, bool]]:
    """As by `nlp.vocab["the"].is_stop = False`, which its pickle leaves out."""
    is_listed = vocab.lex_attr_getters.get(sys.modules["spacy.attrs"].IS_STOP, lambda word: False)
    return sorted((word.text, word.is_stop) for word in vocab if word.is_stop != is_listed(word.text))


@rule("tokenizers.Tokenizer")
def _tokenizer(tokenizer: Any) -> Essence | None:
    # Its pickle leaves this setting out.
    return (type(tokenizer), tokenizer.to_str(), "encode_special_tokens") if tokenizer.encode_special_tokens else None


@rule("numpy.ndarray")
def _numpy_array(array: Any) -> Essence | None:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap):
        return None
    if array.dtype.hasobject:
        return (array.dtype, array.shape, array.ravel().tolist())
    return (array.dtype, array.shape, _digest_array(array))


def _digest_array(array: Any) -> str:
    flat = sys.modules["numpy"].ascontiguousarray(array).reshape(-1)
    return digest_bytes(flat.view("uint8") if flat.nbytes else b"")


@rule("torch.Tensor")
def _torch_tensor(tensor: Any) -> Essence | None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return None
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().reshape(-1)
    content = _digest_array(flat.view(torch.uint8).numpy()) if flat.numel() else ""
    # The device's number is left out: which GPU holds a model does not change its results.
    kind = (str(tensor.dtype), tuple(tensor.shape), tensor.device.type, tensor.requires_grad)
    return (type(tensor), kind, content, vars(tensor))


@rule("torch.storage.TypedStorage", "torch.storage.UntypedStorage")
def _torch_storage(storage: Any) -> Essence:
    # Pickle names a storage by its address.
    torch = sys.modules["torch"]
    raw = getattr(storage, "_untyped_storage", storage)
    content = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw)
    return (str(getattr(storage, "dtype", "")), content)


def is_parametrized(module: Any) -> bool:
    """As under `weight_norm`. torch refuses to pickle such a layer, whose class it has made for the occasion."""
    return type(module).__module__ == "torch.nn.utils.parametrize" and hasattr(module, "parametrizations")


@rule("torch.nn.modules.module.Module")
def _parametrized_layer(module: Any) -> Essence | None:
    return (type(module).__base__, vars(module)) if is_parametrized(module) else None


@rule("pyarrow.lib.Buffer")
def _arrow_buffer(buffer: Any) -> Essence:
    return (digest_bytes(buffer) if buffer.size else "",)


@rule("pandas.DataFrame", "pandas.core.frame.DataFrame")
def _pandas_frame(frame: Any) -> Essence:
    # Pickle shows how pandas groups the columns in memory, which changes with use.
    return (type(frame), frame.columns, frame.index, [column.array for _, column in frame.items()], frame.attrs)


def _without(state: dict[str, Any], where_from: tuple[str, ...], scratch: tuple[str, ...] = ()) -> Essence:
    """Leaves out where a pretrained object was loaded from, unless the code asks for that."""
    dropped = {name: value for name, value in state.items() if name in where_from or name.endswith("_file")}
    kept = {name: state[name] for name in sorted(state) if name not in dropped and name not in scratch}
    return (kept, IfMentioned((*where_from, *dropped), lambda: dropped))


@rule("transformers.tokenization_utils_base.PreTrainedTokenizerBase")
def _transformers_tokenizer(tokenizer: Any) -> Essence:
    state = dict(tokenizer.__getstate__())
    described: list[Any] = [type(tokenizer)]
    if hasattr(state.get("_tokenizer"), "to_str"):
        backend = state.pop("_tokenizer")
        # Each call sets the padding and truncation, which come first, from its own arguments.
        last_call, marker, rest = backend.to_str().partition('"added_tokens":')
        described += [type(backend), marker + rest if marker else last_call]
        described.append(IfMentioned(("backend_tokenizer", "_tokenizer"), lambda: last_call))
        if isinstance(state.get("_vocab"), dict):
            state["_vocab"] = IfMentioned(("_vocab",), lambda: sorted(tokenizer._vocab.items()))
    where_from = ("name_or_path", "is_local", "local_files_only", "files_loaded")
    described += _without(state.pop("init_kwargs", {}), where_from, ("vocab", "merges", "token"))
    scratch = ("deprecation_warnings", "_in_target_context_manager", "cache", "verbose")
    return (*described, *_without(state, where_from, scratch))


@rule("transformers.configuration_utils.PreTrainedConfig", "transformers.modeling_utils.PreTrainedModel")
def _transformers_model(model: Any) -> Essence:
    return (type(model), *_without(vars(model), ("name_or_path", "_name_or_path", "_commit_hash")))


@rule("transformers.generation.configuration_utils.GenerationConfig")
def _generation_settings(config: Any) -> Essence:
    # That hash differs in each process.
    return (type(config), _all_but("_original_object_hash", vars(config)))

"""Makes a small copy of any model's config.

The rules go by the names of the keys and by their ratios, so they also hold for a family that
nobody has seen. Head sizes stay as they are, and with them everything about RoPE.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from stoker.checkpoint.hf_config import Json
from stoker.intmath import round_up
from stoker.models.transformers.hf_model import load_config

NUM_TEXT_TOKENS = 256  # Lower ids are text. The placeholders of images and audio come after them.
_VOCAB_SIZE = 384
_CODEBOOK_SIZE = 16
_NUM_FIXED_IDS = 16  # These keep their values: some families count positions from the padding id.
_MAX_POSITIONS = 256
_ORIGINAL_POSITIONS = 64  # Where scaled RoPE starts.
_HIDDEN_SIZE = 128  # Unless the heads decide it.
_NUM_HEADS = 4
_MAX_HEAD_SIZE = 256
_MIN_INDEX_HEADS = 16  # With few, ReLU leaves many of an indexer's scores tied at zero.
_MAX_KINDS = 4  # A per-layer list with more distinct values holds numbers, not kinds of layer.


def _keys(*patterns: str) -> Callable[[str], re.Match[str] | None]:
    return re.compile("|".join(patterns)).fullmatch


_is_depth = _keys(
    r"num_(hidden_|decoder_|encoder_|global_)?layers|n_layers?|(de|en)coder_layers|depth",
    r"num_blocks|num_layers_per_stack|conf_num_hidden_layers",
)
_is_layer_list = _keys(r".*(layers|layer_ids|layer_indices|layers_indices|_idxs|_indexes)")
_is_layer_source = _keys(r".*source_layers?")
_is_layer_boundary = _keys(
    r"first_k_.*|(num|n)_dense_(layers|blocks)|max_window_layers|n_input_layers",
    r".*layer_(start_index|index_start|index_end)",
)
_is_last_layer = _keys(r".*layer_end_index")
_is_tail_length = _keys(r"num_kv_shared_layers|n_output_layers")
_is_period = _keys(
    r".*(_period|_interval|_step|_freq|every_n_layers|window_pattern)|layer_group_size",
    r"n_layers_per_.*",
)
_is_hidden_size = _keys(r"hidden_size|d_model|n_embd|emb_dim")
_is_main_heads = _keys(r"(num_|decoder_|num_decoder_)?attention_heads|n_heads?|num_heads")
_is_heads = _keys(r".*_heads?(_per_layer)?|num_query_groups")
_is_kv_heads = _keys(r".*(key_value|kv|kv_n|key)_heads.*|num_query_groups")
_is_head_size = _keys(r"head_dim|kv_channels|dim_head|d_kv|attention_head_size")
_is_mlp_width = _keys(r".*(intermediate|ffn|mlp|feed_forward).*_(size|dim|mlp)|ffn_dim|mlp_dim")
_is_width = _keys(
    r".*(hidden_size|embed_dim|embedding_(size|dim)|_rank|lowrank|latent_size|_(in|out)put_dim).*",
    r".*_input_size|d_model|n_embd|emb_dim|projection_dim",
    r"d_ff|dff|dim_ff|d_inner|n_inner|lru_width|.*_(proj|in|out|mid|ff)_dim|(block|conv|codebook)_dim",
)
_is_num_experts = _keys(r"(moe_)?(num|n)_(local_|routed_)?experts")
_is_experts_per_token = _keys(r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts")
_is_num_groups = _keys(r"n_group|num_expert_groups?")
_is_window = _keys(
    r"(.*_)?windows?(_sizes?|_len(gth)?)?|attention_chunk_size|local_attention",
    r"index_topk|indexer_budget|index_pool_size|floor_scale|.*_n_floor|rel_extent",
)
_is_scan_chunk = _keys(r"(mamba_)?chunk_size|block_size|index_block_size")
_is_max_positions = _keys(
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions",
    r"context_length|model_max_length",
)
_is_cap = _keys(r".*(softcap(ping)?|soft_cap)|swiglu_limit|clip_qkv")
_is_vocab_size = _keys(r".*vocab(_size.*|_offset)?")
_is_token_id = _keys(r".*_token_(ids?|index)|(bos|eos|pad|unk|mask)_index")
_is_token_offset = _keys(r".*_token_offset")
_is_placeholder = _keys(r".*(image|video|audio|vision|[be]o[ia]_).*")


def shrink_config(
    hf_config: Json,
    *,
    keep_towers: bool = False,
    keep_layers: bool = False,
    keep_heads: bool = False,
    min_window: int = 0,
) -> Json:
    """A copy of a config.json with few and narrow layers, and every feature of the original.

    It has each kind of layer next to each of its neighbours. Windows and other lengths are so
    short that 100 tokens go past them, and caps so low that they change the result. The options
    leave parts at full size: the encoders of images and audio, the number of layers, or the heads
    and the widths that go with them. No window is shortened to less than `min_window`.
    """
    # transformers fills in the defaults, and spells patterns of layers out as lists.
    small: Json = load_config(hf_config).to_dict()
    sections = list(_sections(small))
    if keep_towers and small.get("text_config"):
        sections = [small, *_sections(small["text_config"])]
    hidden_sizes = {}
    # Other sections name the decoder's hidden size, so it has the last word.
    for section in sorted(sections, key=lambda section: section is small.get("text_config")):
        if key := _find(section, _is_hidden_size):
            hidden_sizes[section[key]] = _small_hidden_size(section, section[key])
    _shrink_vocabulary(sections)
    for section in sections:
        section.pop("quantization_config", None)
        if "dtype" in section:
            section["dtype"] = "float32"
        if not keep_layers:
            _shrink_layers(section)
            _clamp_feature_layers(section)
        small_width = _width_map(section)
        _replace(section, _is_mlp_width, small_width)
        if not keep_heads:
            original = copy.deepcopy(section)
            _shrink_widths(section, hidden_sizes, small_width)
            _shrink_heads(section, original)
            _shrink_mamba(section, original)
        _shrink_experts(section)
        _shrink_lengths(section, min_window)
        _replace(section, _is_cap, lambda cap: type(cap)(min(cap, 2)))
    return small


def special_token_ids(small_config: Json) -> list[int]:
    """The text tokens that a small config names, such as those for padding and the end."""
    ids = {each for section in _sections(small_config) for each in _values(section, _is_token_id)}
    return sorted({0} | {each for each in ids if each < NUM_TEXT_TOKENS})


def _sections(config: Json) -> Iterator[Json]:
    """The config and those nested in it, such as `text_config`."""
    yield config
    for value in config.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from _sections(value)


def _find(section: Json, is_wanted: Callable[[str], Any]) -> str | None:
    """The first wanted key that holds a positive integer."""
    return next((key for key in section if is_wanted(key) and _is_count(section[key])), None)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _parts(section: Json) -> list[Json]:
    """A section, and its overrides for single layers."""
    return [section, *(section.get("per_layer_config") or {}).values()]


def _values(section: Json, is_wanted: Callable[[str], Any]) -> list[int]:
    """The distinct positive integers under the wanted keys, in ascending order."""
    found: set[int] = set()
    for part in _parts(section):
        for key in filter(is_wanted, part):
            found.update(filter(_is_count, part[key] if type(part[key]) is list else [part[key]]))
    return sorted(found)


def _replace(section: Json, is_wanted: Callable[[str], Any], new: Callable[[Any], Any]) -> None:
    """Replace each positive number under the wanted keys, in lists too."""

    def replaced(value: Any) -> Any:
        if isinstance(value, list):
            return [replaced(each) for each in value]
        return new(value) if type(value) in (int, float) and value > 0 else value

    for part in _parts(section):
        for key in filter(is_wanted, part):
            part[key] = replaced(part[key])


def _shrink_vocabulary(sections: list[Json]) -> None:
    text_section = sections[0].get("text_config") or sections[0]
    vocab_size = text_section.get("vocab_size") or _VOCAB_SIZE
    ids = sorted({each for section in sections for each in _values(section, _is_token_id)})

    def small_size(size: int) -> int:
        return _VOCAB_SIZE if size >= vocab_size else min(size, _VOCAB_SIZE - 32)

    def text_id(token_id: int) -> int:
        return token_id if token_id < _NUM_FIXED_IDS else _NUM_FIXED_IDS + ids.index(token_id)

    # The codes of images and audio may be consecutive ranges at the end of the vocabulary.
    offsets = _values(sections[0], _is_token_offset)
    first_code = _VOCAB_SIZE - _CODEBOOK_SIZE * len(offsets)
    _replace(
        sections[0], _is_token_offset, lambda old: first_code + _CODEBOOK_SIZE * offsets.index(old)
    )
    for section in sections:
        _replace(section, _keys("codebook_size"), lambda _: _CODEBOOK_SIZE)
        _replace(section, _is_vocab_size, small_size)
        _replace(section, lambda key: _is_token_id(key) and not _is_placeholder(key), text_id)
        _replace(
            section,
            lambda key: _is_token_id(key) and _is_placeholder(key),
            lambda token_id: NUM_TEXT_TOKENS + ids.index(token_id),
        )


def _shrink_layers(section: Json) -> None:
    depths = _values(section, _is_depth) or [
        len(value) for key, value in section.items() if key == "layers_block_type" and value
    ]
    if not depths:
        return
    depth = section.get("num_hidden_layers") or depths[-1]
    per_layer = [
        key
        for key, value in section.items()
        if isinstance(value, list) and len(value) == depth and not _is_index_list(key, value)
        if not _is_token_id(key) and key != "architectures"
    ]
    kept = _choose_layers(section, depth, per_layer)

    def count_below(index: int) -> int:
        return sum(layer < index for layer in kept)

    for key, value in section.items():
        if key in per_layer:
            section[key] = [value[layer] for layer in kept]
            if _is_layer_source(key):
                section[key] = [count_below(source) for source in section[key]]
        elif _is_index_list(key, value):
            section[key] = [count_below(layer) for layer in value if layer in kept]
    if overrides := section.get("per_layer_config"):
        section["per_layer_config"] = {
            str(kept.index(int(layer))): values
            for layer, values in overrides.items()
            if int(layer) in kept
        }
    _replace(section, _is_depth, lambda old: len(kept) if old == depth else min(old, 2))
    _replace(section, _is_layer_boundary, count_below)
    _replace(section, _is_last_layer, lambda last: count_below(last + 1) - 1)
    _replace(section, _is_tail_length, lambda length: len(kept) - count_below(depth - length))
    if "n_recurrent_layers" in section:
        outer = section["n_input_layers"] + section["n_output_layers"]
        section["n_recurrent_layers"] = len(kept) - outer
    if "attention_types" in section:  # GPT-Neo's run-length form of `attention_layers`.
        section["attention_types"] = [[section["attention_layers"], 1]]


def _clamp_feature_layers(section: Json) -> None:
    """Take a vision tower's features from layers that the small one has."""
    for key in filter(_keys(r"vision_feature_layers?"), section):
        if isinstance(layers := section[key], list):
            section[key] = [max(-2, min(layer, 1)) for layer in layers]
        elif layers is not None:
            section[key] = max(-2, min(layers, 1))


def _is_index_list(key: str, value: Any) -> bool:
    """Whether the value lists some layers by their indices."""
    return (
        bool(_is_layer_list(key))
        and not _is_layer_source(key)
        and isinstance(value, list)
        and all(type(each) is int for each in value)
        and len(set(value)) == len(value)
    )


def _choose_layers(section: Json, depth: int, per_layer: list[str]) -> list[int]:
    """The layers to keep: the first of each kind, and of each pair of neighbouring kinds."""
    layers = range(depth)
    features: list[list[Any]] = []
    sources = []
    for key, value in section.items():
        if key in per_layer and _is_layer_source(key):
            sources.append(value)
            features.append([value[layer] == layer for layer in layers])
        elif key in per_layer and len(set(map(str, value))) <= _MAX_KINDS:
            features.append(list(map(str, value)))
        elif _is_index_list(key, value):
            features.append([layer in value for layer in layers])
        elif key == "per_layer_config" and value:
            overrides = {int(layer): str(values) for layer, values in value.items()}
            features.append([overrides.get(layer) for layer in layers])
    boundaries = _values(section, _is_layer_boundary)
    boundaries += [last + 1 for last in _values(section, _is_last_layer)]
    boundaries += [depth - length for length in _values(section, _is_tail_length)]
    features += [[layer < boundary for layer in layers] for boundary in boundaries]
    kinds = [tuple(feature[layer] for feature in features) for layer in layers]

    # A pattern that the model computes from a layer's index survives only in whole periods.
    periods = [each for each in _values(section, _is_period) if each < depth]
    if set(kinds[0::2]).isdisjoint(kinds[1::2]):  # The halves of a layer may be listed apart.
        periods.append(2)
    period = math.lcm(*periods)
    first_pairs: dict[Any, int] = {}
    for layer in layers[1:]:
        first_pairs.setdefault((kinds[layer - 1], kinds[layer], layer % period), layer)
    kept = {0, *first_pairs.values(), *(layer - 1 for layer in first_pairs.values())}
    if kinds[max(kept)] != kinds[-1]:  # Some families insist on the kind of their last layer.
        kept.add(max(kept) + kinds[max(kept) :].index(kinds[-1]))
    kept |= {source[layer] for source in sources for layer in kept}
    blocks = {layer // period for layer in kept}
    stop = round_up(max(kept) + 1, math.gcd(period, 2))
    return [layer for layer in layers[:stop] if layer // period in blocks]


def _main_heads(section: Json) -> int | None:
    key = "num_attention_heads"
    found = key if _is_count(section.get(key)) else _find(section, _is_main_heads)
    return section[found] if found else None


def _small_hidden_size(section: Json, hidden_size: int) -> int:
    """The width of the remaining heads, if that is what the hidden size is in the original."""
    heads = _main_heads(section)
    size_key = _find(section, _is_head_size)
    if not heads or hidden_size % heads or (size_key and heads * section[size_key] != hidden_size):
        return min(hidden_size, _HIDDEN_SIZE)
    return min(hidden_size // heads, _MAX_HEAD_SIZE) * min(heads, _NUM_HEADS)


def _width_map(section: Json) -> Callable[[int], int]:
    """A small width for each of the section's. Equal ones stay equal, and others different."""
    widths = _values(section, lambda key: _is_mlp_width(key) or _is_width(key))
    return lambda width: min(width, 32 * (2 + widths.index(width)))


def _shrink_widths(
    section: Json, hidden_sizes: dict[int, int], small_width: Callable[[int], int]
) -> None:
    """Shrink the hidden size and the other widths. One that is a hidden size stays that."""
    if hidden_key := _find(section, _is_hidden_size):
        old = section[hidden_key]
        new = _small_hidden_size(section, old)
        hidden_sizes = {2 * old: 2 * new} | hidden_sizes | {old: new}
    _replace(
        section,
        lambda key: _is_width(key) and not _is_mlp_width(key),
        lambda width: hidden_sizes.get(width) or small_width(width),
    )


def _shrink_heads(section: Json, original: Json) -> None:
    """Multi-head, grouped-query and multi-query attention each stay what they are."""
    main_heads = _main_heads(original)
    kv_key = _find(original, _keys("num_key_value_heads"))
    main_kv_heads = original[kv_key] if kv_key else 0

    def small_heads(key: str, heads: int) -> int:
        if key.startswith("index") and heads >= _MIN_INDEX_HEADS:
            return min(heads, 2 * _MIN_INDEX_HEADS)
        is_other_kind = "attention_heads" in key and heads != main_heads
        return min(heads, 2 * _NUM_HEADS if is_other_kind else _NUM_HEADS)

    def small_kv_heads(key: str, kv_heads: int, part: Json) -> int:
        query_key = key.replace("key_value", "attention").replace("key_heads", "value_heads")
        heads = part.get(query_key) if query_key != key else None
        if kv_heads == (heads or main_heads):
            return small_heads(query_key, kv_heads)
        if "key_value" in key and main_kv_heads and kv_heads != main_kv_heads:
            return _NUM_HEADS if kv_heads > main_kv_heads else 1
        return min(kv_heads, 2)

    def small_count(key: str, value: Any, part: Json) -> Any:
        if isinstance(value, list):
            return [small_count(key, each, part) for each in value]
        if not _is_count(value):
            return value
        return small_kv_heads(key, value, part) if _is_kv_heads(key) else small_heads(key, value)

    for part, old in zip(_parts(section), _parts(original), strict=True):
        for key in filter(_is_heads, old):
            if "mamba" not in key:
                part[key] = small_count(key, old[key], old)


def _shrink_mamba(section: Json, original: Json) -> None:
    """Keep a Mamba mixer's heads as wide, together, as the layer that they divide."""
    _replace(section, _keys(r"(mamba_)?n_?groups"), lambda groups: min(groups, 2))
    expand = original.get("mamba_expand") or original.get("expand")
    heads_key = _find(original, _keys(r"mamba_(n|num)_heads|n_mamba_heads|num_heads"))
    size_key = _find(original, _keys(r"mamba_(d_head|head_?dim)")) or "head_dim"
    if not expand or not heads_key or not _is_count(original.get(size_key)):
        return
    heads = min(original[heads_key], 8)
    if original[heads_key] * original[size_key] == expand * original["hidden_size"]:
        width = int(expand * section["hidden_size"])
        if width % (2 * original[size_key]):
            section[size_key] = width // heads
        heads = width // section[size_key]
    section[heads_key] = heads
    _replace(section, _keys("mamba_d_ssm"), lambda _: heads * section[size_key])


def _shrink_experts(section: Json) -> None:
    has_groups = max(_values(section, _is_num_groups), default=1) > 1
    groups = section.get(_find(section, _is_num_groups) or "")
    _replace(section, _keys("topk_group"), lambda k: min(k, 4 if k == groups else 2))
    _replace(section, _is_num_groups, lambda count: min(count, 4))
    _replace(section, _is_num_experts, lambda count: min(count, 16 if has_groups else 8))
    _replace(section, _is_experts_per_token, lambda count: min(count, 3))
    _replace(section, _keys("zero_expert_num"), lambda count: min(count, 4))


def _shrink_lengths(section: Json, min_window: int) -> None:
    windows = _values(section, _is_window)
    shortest = max(32, min_window)
    _replace(section, _is_window, lambda length: min(length, shortest + 16 * windows.index(length)))
    _replace(section, _is_scan_chunk, lambda length: min(length, 16))
    _replace(section, _keys("index_topk_blocks", "index_num_heads"), lambda count: min(count, 2))
    _replace(
        section, _keys("index_num_local_tokens", "index_compression"), lambda count: min(count, 8)
    )

    # RoPE's scaling factor may be the ratio of these two lengths.
    key = "original_max_position_embeddings"
    rope = section.get("rope_parameters") or {}
    holders = [each for each in (section, rope, *rope.values()) if isinstance(each, dict)]
    holders = [holder for holder in holders if _is_count(holder.get(key))]
    longest = max(_values(section, _is_max_positions), default=0)
    ratio = longest / holders[-1][key] if holders else 1
    is_scaled = ratio >= 2
    new_longest = round(ratio * _ORIGINAL_POSITIONS) if is_scaled else _MAX_POSITIONS
    _replace(section, _is_max_positions, lambda length: min(length, new_longest))
    for holder in holders:
        holder[key] = min(holder[key], _ORIGINAL_POSITIONS if is_scaled else _MAX_POSITIONS)

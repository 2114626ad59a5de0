"""Which matrices get a fifth bit in w4a8."""

from stoker.weights.sensitivity import find_sensitive_tensors


def names(template, layers):
    return {template.format(layer) for layer in layers}


def test_values_and_the_early_and_last_down_projections_of_each_stack_are_chosen():
    value, query = (
        "model.layers.{}.self_attn.v_proj.weight",
        "model.layers.{}.self_attn.q_proj.weight",
    )
    expert = "model.layers.{}.mlp.experts.99.down_proj.weight"
    tower = "visual.blocks.{}.mlp.down_proj.weight"
    decoder = [name for each in (value, query, expert) for name in names(each, range(16))]

    found = find_sensitive_tensors([*decoder, *names(tower, range(4)), "lm_head.weight"])

    early_and_last = [*range(8), 14, 15]
    assert found == names(value, range(16)) | names(expert, early_and_last) | names(tower, [0, 1])

"""Passes over how arrays are laid out and viewed."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.layout import _channels_last, _fold_scales, _fold_views

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [_channels_last.ChannelsLast, _fold_scales.FoldScales, _fold_views.FoldViews]

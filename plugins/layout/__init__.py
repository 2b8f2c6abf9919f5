"""Passes over how arrays are laid out and viewed."""

from treadle.pipeline import GraphPass, hook
from treadle.plugins.layout._channels_last import ChannelsLast
from treadle.plugins.layout._fold_scales import FoldScales
from treadle.plugins.layout._fold_views import FoldViews

TREADLE_API = 1


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [ChannelsLast, FoldScales, FoldViews]

"""Forward-mode and second derivatives. Each is a change to a Call, which the same oracle then judges."""

from gradlint.oracle.higher_order.forward_mode import judge_forward_mode
from gradlint.oracle.higher_order.second_order import judge_reverse_over_forward, judge_second_order

# By the name of the axis.
JUDGES = {"forward_mode": judge_forward_mode, "second_order": judge_second_order}

__all__ = ["JUDGES", "judge_forward_mode", "judge_reverse_over_forward", "judge_second_order"]

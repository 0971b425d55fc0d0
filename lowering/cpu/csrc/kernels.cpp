// The one translation unit, so that the headers are parsed once.
#include "activate_rows.h"
#include "casts.h"
#include "entry.h"
#include "grouped_mm.h"
#include "moe_backward.h"
#include "moe_forward.h"
#include "plan.h"
#include "routed_mm.h"
#include "rows.h"

EP_KERNEL(activate_rows, ep_ops::ActivateRows)
EP_KERNEL(combine_backward, ep_ops::CombineBackward)
EP_KERNEL(combine_mm, ep_ops::CombineMm)
EP_KERNEL(dequantize, ep_ops::Dequantize)
EP_KERNEL(gather, ep_ops::Gather)
EP_KERNEL(gather_mm, ep_ops::GatherMm)
EP_KERNEL(gather_sum, ep_ops::GatherSum)
EP_KERNEL(gather_wgrad, ep_ops::GatherWgrad)
EP_KERNEL(group_sum, ep_ops::GroupSum)
EP_KERNEL(grouped_mm, ep_ops::GroupedMm)
EP_KERNEL(grouped_wgrad, ep_ops::GroupedWgrad)
EP_KERNEL(index_padding, ep_ops::IndexPadding)
EP_KERNEL(moe_backward, ep_ops::MoeBackward)
EP_KERNEL(moe_forward, ep_ops::MoeForward)
EP_KERNEL(quantize_rows, ep_ops::QuantizeRows)
EP_KERNEL(sort_routes, ep_ops::SortRoutes)

// The one translation unit, so that the headers are parsed once.
#include "activate_mm.h"
#include "casts.h"
#include "combine_mm.h"
#include "entry.h"
#include "exchange_plan.h"
#include "group_sum.h"
#include "grouped_wgrad.h"
#include "plan.h"
#include "rows.h"

EP_KERNEL(activate_mm, ep_ops::ActivateMm)
EP_KERNEL(combine_backward, ep_ops::CombineBackward)
EP_KERNEL(combine_mm, ep_ops::CombineMm)
EP_KERNEL(dequantize, ep_ops::Dequantize)
EP_KERNEL(differentiate_mm, ep_ops::DifferentiateMm)
EP_KERNEL(gather, ep_ops::Gather)
EP_KERNEL(gather_sum, ep_ops::GatherSum)
EP_KERNEL(group_sum, ep_ops::GroupSum)
EP_KERNEL(grouped_mm, ep_ops::GroupedMm)
EP_KERNEL(grouped_wgrad, ep_ops::GroupedWgrad)
EP_KERNEL(index_padding, ep_ops::IndexPadding)
EP_KERNEL(peer_get, ep_ops::GatherSum)
EP_KERNEL(plan_received, ep_ops::PlanReceived)
EP_KERNEL(plan_sends, ep_ops::PlanSends)
EP_KERNEL(prefer_huge_pages, ep_ops::PreferHugePages)
EP_KERNEL(quantize_rows, ep_ops::QuantizeRows)
EP_KERNEL(sort_routes, ep_ops::SortRoutes)

#pragma once

#include "kernels/cpu/operands.h"

namespace troupe::kernels::cpu {

// As Backend::recur.
void run_recurrence(const Step& step, const RecurrentShape& shape, const Recurrence& recurrence,
                    Rows projected, Rows rates, Rows convolved, Rows out);

}  // namespace troupe::kernels::cpu

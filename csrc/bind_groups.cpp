#include "binding.h"
#include "group.h"

namespace stoker {

void bind_groups(nb::module_& m, nb::class_<Device>& device) {
  nb::class_<Group>(m, "Group")
      .def("__init__",
           [](Group* self, Address memory, int first, int size, int member, bool spin,
              Address waiting) {
             new (self) Group(at<char>(memory), first, size, member, spin, at<Waiting>(waiting));
           })
      .def_static("bytes", &Group::bytes);
  device.def(
      "sum",
      [](Device& d, Group* group, int site, Address x, size_t count, Address out) {
        d.submit(group_sum, group, site, at<float>(x), count, at<float>(out));
      },
      Unlocked());
  device.def(
      "gather",
      [](Device& d, Group* group, int site, View x, View out) {
        d.submit(group_gather, group, site, rows(x), rows(out));
      },
      Unlocked());
}

}  // namespace stoker

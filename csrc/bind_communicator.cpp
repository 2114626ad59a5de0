// Python bindings for the shared-memory collectives.
#include "binding.h"
#include "shm_communicator.h"

namespace stoker {

void bind_communicator(nb::module_& m, nb::class_<Dispatcher>& dispatcher) {
  nb::class_<ShmCommunicator>(m, "ShmCommunicator")
      .def("__init__",
           [](ShmCommunicator* self, Address memory, int first_rank, int size, int rank_in_group,
              bool spin, Address status) {
             new (self) ShmCommunicator(pointer<char>(memory), first_rank, size, rank_in_group,
                                        spin, pointer<WaitStatus>(status));
           })
      .def_static("bytes", &ShmCommunicator::bytes);
  dispatcher.def(
      "all_reduce",
      [](Dispatcher& self, ShmCommunicator* comm, int collective_index, Address x, size_t count,
         Address out) {
        self.launch(all_reduce, comm, collective_index, pointer<float>(x), count,
                    pointer<float>(out));
      },
      ReleaseGil());
  dispatcher.def(
      "all_gather",
      [](Dispatcher& self, ShmCommunicator* comm, int collective_index, ViewTuple x,
         ViewTuple out) {
        self.launch(all_gather, comm, collective_index, matrix_view(x), matrix_view(out));
      },
      ReleaseGil());
}

}  // namespace stoker

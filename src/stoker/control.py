"""Moved to stoker.ipc."""

from stoker.ipc.control_messages import FILES_CHANGED as FILES_CHANGED
from stoker.ipc.control_messages import Announce as Announce
from stoker.ipc.control_messages import Attach as Attach
from stoker.ipc.control_messages import Checked as Checked
from stoker.ipc.control_messages import Checksums as Checksums
from stoker.ipc.control_messages import Drain as Drain
from stoker.ipc.control_messages import Exited as Exited
from stoker.ipc.control_messages import Failed as Failed
from stoker.ipc.control_messages import Fork as Fork
from stoker.ipc.control_messages import Forked as Forked
from stoker.ipc.control_messages import InFlight as InFlight
from stoker.ipc.control_messages import Judged as Judged
from stoker.ipc.control_messages import Kind as Kind
from stoker.ipc.control_messages import Load as Load
from stoker.ipc.control_messages import Loaded as Loaded
from stoker.ipc.control_messages import Lost as Lost
from stoker.ipc.control_messages import Meet as Meet
from stoker.ipc.control_messages import Planned as Planned
from stoker.ipc.control_messages import Post as Post
from stoker.ipc.control_messages import Ready as Ready
from stoker.ipc.control_messages import Serving as Serving
from stoker.ipc.control_messages import ShardChecksums as ShardChecksums
from stoker.ipc.control_messages import Start as Start
from stoker.ipc.control_messages import ToChild as ToChild
from stoker.ipc.control_messages import ToSupervisor as ToSupervisor
from stoker.ipc.control_messages import Wire as Wire

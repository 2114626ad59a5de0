from stoker.outputs import RequestOutput as RequestOutput

from stoker.batch.records import setup_digest as setup_digest

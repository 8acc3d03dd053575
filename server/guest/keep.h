/* Values that the server leaves with the guest. No child inherits the pages that hold them. */
#pragma once
#include "peer.h"

Handler serve_remember, serve_recall;

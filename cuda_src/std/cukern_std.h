// This folder stands in for the standard library, which NVRTC lacks. Most of its headers include
// libcu++'s of the same name, and then this one, which makes `std::name` find `cuda::std::name`.
#pragma once

namespace std {
using namespace ::cuda::std;
}
